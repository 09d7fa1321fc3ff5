//! Describes the lists in each of the protocol's messages, and the memory that one decoded entry takes.
//!
//! This is read from the `.proto` descriptors, so a new message or field needs no code here.

use std::{collections::HashMap, sync::LazyLock};

use prost::Message;
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorSet,
    field_descriptor_proto::{Label, Type},
};

/// The descriptors of the calls between nodes.
const NODE_DESCRIPTORS: &[u8] =
    include_bytes!(concat!(env!("OUT_DIR"), "/keylane.replication.v1.bin"));

/// Events are never decoded together (see `push_batch.rs`), so one costs only its place in the log's record.
/// An emitted one is kept as bytes.
const EVENT: (&str, usize) = (".keylane.v1.Event", 128);
/// A string, and the least that the allocator gives its text.
const STRING_BYTES: usize = size_of::<String>() + 16;
/// The nodes of a `BTreeMap` may be half empty.
const MAP_ENTRY_BYTES: usize = 2 * size_of::<String>();

pub static PROTOCOL: LazyLock<Protocol> = LazyLock::new(Protocol::new);

pub struct Protocol {
    /// By gRPC path.
    methods: HashMap<String, Input>,
    /// By full name, with its leading dot.
    messages: HashMap<String, Shape>,
}

/// A method's request.
pub struct Input {
    pub shape: Shape,
    pub streaming: bool,
}

/// The fields of a message that are lists or maps, or that lead to one.
#[derive(Clone, Default)]
pub struct Shape(Vec<Field>);

#[derive(Clone)]
pub struct Field {
    number: u64,
    pub name: String,
    /// The memory that each entry takes, beyond its text. 0 if the field does not repeat.
    pub entry_bytes: usize,
    /// It is a list of numbers, which may come packed.
    pub numeric: bool,
    /// It is in the public API, where every list has the same limit.
    pub public: bool,
    pub shape: Shape,
}

impl Shape {
    pub fn field(&self, number: u64) -> Option<&Field> {
        self.0.iter().find(|field| field.number == number)
    }

    pub fn is_flat(&self) -> bool {
        self.0.is_empty()
    }
}

impl Protocol {
    fn new() -> Self {
        let sets = [crate::proto::DESCRIPTORS, NODE_DESCRIPTORS];
        let sets = sets.map(|set| FileDescriptorSet::decode(set).expect("the build wrote it"));
        let files = || sets.iter().flat_map(|set| &set.file);
        let mut types = Types::default();
        files().for_each(|file| types.add(&format!(".{}", file.package()), &file.message_type));

        let mut methods = HashMap::new();
        for file in files() {
            for service in &file.service {
                for method in &service.method {
                    let path = format!("/{}.{}/{}", file.package(), service.name(), method.name());
                    let shape = types.shape(method.input_type());
                    methods.insert(path, Input { shape, streaming: method.client_streaming() });
                }
            }
        }
        let messages = types.0.keys().map(|name| (name.clone(), types.shape(name))).collect();
        Self { methods, messages }
    }

    /// `None` for health and reflection, whose requests have no lists.
    pub fn input(&self, path: &str) -> Option<&Input> {
        self.methods.get(path)
    }

    /// The same path, if it is that of a method of the public API.
    pub fn public_path(&self, path: &str) -> Option<&str> {
        let (path, _) = self.methods.get_key_value(path)?;
        path.starts_with("/keylane.v1.").then_some(path)
    }

    /// By its name within either of Keylane's packages.
    pub fn message(&self, name: &str) -> Option<&Shape> {
        let within = |package| self.messages.get(&format!(".{package}.{name}"));
        within("keylane.v1").or_else(|| within("keylane.replication.v1"))
    }
}

/// Messages by their full names. None of them contains itself.
#[derive(Default)]
struct Types<'a>(HashMap<String, &'a DescriptorProto>);

impl<'a> Types<'a> {
    fn add(&mut self, scope: &str, messages: &'a [DescriptorProto]) {
        for message in messages {
            let name = format!("{scope}.{}", message.name());
            self.add(&name, &message.nested_type);
            self.0.insert(name, message);
        }
    }

    fn shape(&self, name: &str) -> Shape {
        let Some(message) = self.0.get(name).filter(|_| name != EVENT.0) else {
            return Shape::default();
        };
        let fields = message.field.iter().map(|field| Field {
            number: field.number() as u64,
            name: field.name().to_owned(),
            entry_bytes: if field.label() == Label::Repeated { self.size(field) } else { 0 },
            numeric: !matches!(field.r#type(), Type::String | Type::Bytes | Type::Message),
            public: name.starts_with(".keylane.v1."),
            shape: self.shape(field.type_name()),
        });
        Shape(fields.filter(|field| field.entry_bytes > 0 || !field.shape.is_flat()).collect())
    }

    /// At least the size of one value of `field`, as prost represents it.
    fn size(&self, field: &FieldDescriptorProto) -> usize {
        match field.r#type() {
            Type::String => STRING_BYTES,
            Type::Bytes => size_of::<bytes::Bytes>(),
            Type::Message if field.type_name() == EVENT.0 => EVENT.1,
            Type::Message => {
                let message = self.0[field.type_name()];
                let in_map = message.options.as_ref().is_some_and(|options| options.map_entry());
                let inline = |field: &FieldDescriptorProto| match field.label() {
                    Label::Repeated => size_of::<Vec<u8>>(),
                    _ if field.type_name() == EVENT.0 => size_of::<bytes::Bytes>(),
                    _ => self.size(field),
                };
                let overhead = if in_map { MAP_ENTRY_BYTES } else { size_of::<usize>() };
                overhead + message.field.iter().map(inline).sum::<usize>()
            }
            _ => size_of::<u64>(),
        }
    }
}
