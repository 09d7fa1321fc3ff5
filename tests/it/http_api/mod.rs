//! The HTTP/JSON API on the `--listen` port.

mod calls;
pub mod client;
mod compression;
mod console;
mod guards;
mod limits;
mod mistakes;
mod mutations;
mod openapi;
mod raw_push;

use prost_reflect::{DescriptorPool, MethodDescriptor};

const PUSH: &str = "/keylane.v1.ProducerService/Push";
const PULL: &str = "/keylane.v1.WorkerService/Pull";
const ACK: &str = "/keylane.v1.WorkerService/Ack";
const CREATE_QUEUE: &str = "/keylane.v1.AdminService/CreateQueue";
const GET_QUEUE: &str = "/keylane.v1.AdminService/GetQueue";
const LIST_QUEUES: &str = "/keylane.v1.AdminService/ListQueues";
const RAW_PUSH: &str = "/v1/queues/q/events?key=a";

/// The unary RPCs of the public protocol, with their paths.
fn unary_methods() -> Vec<(String, MethodDescriptor)> {
    let pool = DescriptorPool::decode(keylane::proto::DESCRIPTORS).unwrap();
    let methods = pool.services().flat_map(|service| Vec::from_iter(service.methods()));
    let unary = methods.filter(|it| !it.is_client_streaming() && !it.is_server_streaming());
    unary.map(|it| (format!("/{}/{}", it.parent_service().full_name(), it.name()), it)).collect()
}
