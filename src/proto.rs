//! The types generated from `proto/keylane/v1/`. Only the edges use them: `client` and `server`.

#![allow(missing_docs, clippy::all)]

tonic::include_proto!("keylane.v1");

/// The encoded `FileDescriptorSet` of the protocol, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/keylane.v1.bin"));
