//! The messages and gRPC stubs of the public protocol, generated from `proto/keylane/v1/`.
//!
//! Use them to send a request that [`Admin`](crate::Admin) has no method for, or to write a client
//! of your own as `docs/protocol.md` describes. New releases add fields to messages, so end struct
//! literals with `..Default::default()`.

#![allow(missing_docs, clippy::all)]

tonic::include_proto!("keylane.v1");

/// The encoded `FileDescriptorSet` of the protocol, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/keylane.v1.bin"));

/// The request of an admin RPC, of `Push` or of `CancelTimer`. [`Admin::call`](crate::Admin::call) can send any of them.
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

// Defines `with_admin_calls!`, which passes a list of the admin RPCs to another macro. See `build.rs`.
include!(concat!(env!("OUT_DIR"), "/admin_calls.rs"));
#[cfg(feature = "server")]
pub(crate) use with_admin_calls;

macro_rules! rpcs {
    ($($module:ident::$Service:ident {
        $($method:ident $name:literal ($Request:ident) -> $Response:ident
            [$($queue:ident)?] [$($items:ident: $Item:ident)?];)*
    })*) => {$($(
        impl Rpc for $Request {
            const PATH: &str = concat!("/keylane.v1.", stringify!($Service), "/", $name);
            type Response = $Response;
            $(fn queue(&self) -> &str { &self.$queue })?
        }

        $(impl Paged for $Request {
            type Item = $Item;

            fn with_page(self, page_size: u32, page_token: String) -> Self {
                Self { page_size, page_token, ..self }
            }

            fn split_page(response: Self::Response) -> (Vec<$Item>, String) {
                (response.$items, response.next_page_token)
            }
        })?
    )*)*};
}

with_admin_calls!(rpcs);

impl Rpc for PushRequest {
    const PATH: &str = "/keylane.v1.ProducerService/Push";
    type Response = PushResponse;

    fn queue(&self) -> &str {
        &self.queue
    }
}

impl Rpc for CancelTimerRequest {
    const PATH: &str = "/keylane.v1.ProducerService/CancelTimer";
    type Response = CancelTimerResponse;

    fn queue(&self) -> &str {
        &self.queue
    }
}
