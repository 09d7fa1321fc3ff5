//! Compiles `proto/` with protox, so that building needs no `protoc`.

use std::{env, error::Error, fmt::Write, fs, path::PathBuf};

use heck::ToSnakeCase;
use prost::Message;
use protox::prost_reflect::{
    DescriptorPool,
    prost_types::{FileDescriptorSet, field_descriptor_proto::Type},
};

/// The types that `keylane::admin` hands to users, which must be free to gain fields and values.
const PUBLIC_TYPES: [&str; 25] = [
    "Assignment",
    "DeadLetter",
    "GetClusterResponse",
    "HistoryEntry",
    "Key",
    "KeyLease",
    "KeyOrder",
    "KeyStatus",
    "Limit",
    "ListShardsResponse",
    "Member",
    "Member.Role",
    "Minute",
    "OutboxTarget",
    "Queue",
    "QueueCounters",
    "Shard",
    "ShardMove",
    "Source",
    "StoredEvent",
    "StoredTimer",
    "Tenant",
    "TenantOrder",
    "Worker",
    "WorkerStatus",
];

const ADMIN_SERVICES: [&str; 4] =
    ["AdminService", "ClusterService", "ConsoleService", "HistoryService"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = fs::read_dir("proto/keylane/v1")?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    files.sort();
    let descriptors = protox::compile(files, ["proto"])?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("keylane.v1.bin"), descriptors.encode_to_vec())?;
    fs::write(out.join("admin_calls.rs"), admin_calls(&descriptors)?)?;
    let mut generator = tonic_prost_build::configure();
    for name in PUBLIC_TYPES {
        generator = generator.type_attribute(format!("keylane.v1.{name}"), "#[non_exhaustive]");
    }
    generator
        .build_server(env::var_os("CARGO_FEATURE_SERVER").is_some())
        .bytes(".keylane")
        .btree_map(".keylane")
        .compile_fds(with_encoded_emits(descriptors))?;

    if env::var_os("CARGO_FEATURE_SERVER").is_some() {
        let files = ["replication", "shard"];
        let files = files.map(|name| format!("proto/keylane/replication/v1/{name}.proto"));
        let descriptors = protox::compile(files, ["proto"])?;
        fs::write(out.join("keylane.replication.v1.bin"), descriptors.encode_to_vec())?;
        // A separate directory, because the public files that these import are generated again.
        fs::create_dir_all(out.join("nodes"))?;
        tonic_prost_build::configure()
            .out_dir(out.join("nodes"))
            .extern_path(".keylane.v1", "crate::proto")
            .bytes(".keylane")
            .btree_map(".keylane")
            .compile_fds(descriptors)?;

        // Generate the event services again for the server, with `src/codec.rs` and the types in `src/wire/`.
        let files = ["proto/keylane/v1/producer.proto", "proto/keylane/v1/worker.proto"];
        let leases = |name| format!("crate::wire::WithLeases<crate::proto::{name}>");
        fs::create_dir_all(out.join("events"))?;
        tonic_prost_build::configure()
            .out_dir(out.join("events"))
            .build_client(false)
            .codec_path("crate::codec::Codec")
            .extern_path(".keylane.v1", "crate::proto")
            .extern_path(".keylane.v1.PushRequest", "crate::wire::PushBatch")
            .extern_path(".keylane.v1.PushStreamRequest", "crate::wire::PushBatch")
            .extern_path(".keylane.v1.PullResponse", leases("PullResponse"))
            .extern_path(".keylane.v1.WorkResponse", leases("WorkResponse"))
            .compile_fds(protox::compile(files, ["proto"])?)?;
    }
    Ok(())
}

/// Declares `Emit.event` as bytes, which is the same on the wire. An emitted event is then encoded once, and the
/// server reads it in place as it does a pushed one.
fn with_encoded_emits(mut descriptors: FileDescriptorSet) -> FileDescriptorSet {
    let messages = descriptors.file.iter_mut().flat_map(|file| &mut file.message_type);
    let fields = messages.filter(|it| it.name() == "Emit").flat_map(|it| &mut it.field);
    for field in fields.filter(|it| it.name() == "event") {
        field.set_type(Type::Bytes);
        field.type_name = None;
    }
    descriptors
}

/// Writes the macro `with_admin_calls!`, which passes a list of the admin RPCs to another macro:
///
/// ```text
/// admin_service_server::AdminService {
///     list_keys "ListKeys" (ListKeysRequest) -> ListKeysResponse [queue] [keys: Key];
/// }
/// ```
///
/// The first brackets are empty if the request names no queue, and the second if the response is not a page.
fn admin_calls(descriptors: &FileDescriptorSet) -> Result<String, Box<dyn Error>> {
    let pool = DescriptorPool::from_file_descriptor_set(descriptors.clone())?;
    let mut list = String::new();
    for service in pool.services().filter(|service| ADMIN_SERVICES.contains(&service.name())) {
        writeln!(list, "{}_server::{} {{", service.name().to_snake_case(), service.name())?;
        for method in service.methods() {
            let (name, input, output) = (method.name(), method.input(), method.output());
            let (request, response) = (input.name(), output.name());
            let queue = input.get_field_by_name("queue").map_or("", |_| "queue");
            write!(
                list,
                "{} {name:?} ({request}) -> {response} [{queue}] [",
                name.to_snake_case()
            )?;
            if input.get_field_by_name("page_token").is_some() {
                let items = output.fields().find(|it| it.is_list()).ok_or("a page has no list")?;
                let item = items.kind().as_message().cloned().ok_or("a page must list messages")?;
                write!(list, "{}: {}", items.name(), item.name())?;
            }
            writeln!(list, "];")?;
        }
        writeln!(list, "}}")?;
    }
    Ok(format!("macro_rules! with_admin_calls {{ ($then:ident) => {{ $then! {{ {list} }} }}; }}"))
}
