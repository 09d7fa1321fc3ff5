//! The messages and gRPC stubs of the public protocol, generated from `proto/keylane/v1/`.
//!
//! Use them to send a request that [`Admin`](crate::Admin) has no method for, or to write a client
//! of your own as `docs/protocol.md` describes. New releases add fields to messages, so end struct
//! literals with `..Default::default()`.

#![allow(missing_docs, clippy::all)]

tonic::include_proto!("keylane.v1");

/// The encoded `FileDescriptorSet` of the protocol, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/keylane.v1.bin"));

/// The request of a unary method. [`Admin::call`](crate::Admin::call) can send any of them.
pub trait Rpc: prost::Message + Clone + 'static {
    /// The method's gRPC path.
    const PATH: &str;
    /// The method's response.
    type Response: prost::Message + Default + 'static;

    /// The queue that the request is about, or an empty string if it has none.
    fn queue(&self) -> &str {
        ""
    }
}

/// The request of a method that returns a list in pages. See [`Admin::list`](crate::Admin::list).
pub trait Paged: Rpc {
    /// What the method lists.
    type Item: Send + 'static;

    /// Sets `page_size` and `page_token`.
    fn with_page(self, page_size: u32, page_token: String) -> Self;

    /// Returns a response's items and its `next_page_token`.
    fn split_page(response: Self::Response) -> (Vec<Self::Item>, String);
}

macro_rules! rpc {
    ($path:literal, $request:ident, $response:ident $(, $queue:ident)?) => {
        impl Rpc for $request {
            const PATH: &str = $path;
            type Response = $response;
            $(fn queue(&self) -> &str { &self.$queue })?
        }
    };
}

macro_rules! paged {
    ($request:ident, $items:ident, $item:ident) => {
        impl Paged for $request {
            type Item = $item;

            fn with_page(self, page_size: u32, page_token: String) -> Self {
                Self { page_size, page_token, ..self }
            }

            fn split_page(response: Self::Response) -> (Vec<$item>, String) {
                (response.$items, response.next_page_token)
            }
        }
    };
}

// `build.rs` writes a call of `rpc!` for each unary method, and of `paged!` for each list.
include!(concat!(env!("OUT_DIR"), "/keylane.v1.rpc.rs"));
