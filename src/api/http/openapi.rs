//! The OpenAPI document. It is generated from the descriptors, and its descriptions are their comments.

use std::sync::LazyLock;

use axum::response::Response;
use bytes::Bytes;
use prost_reflect::{FieldDescriptor, FileDescriptor, Kind, MethodDescriptor};
use serde_json::{Map, Value, json};

use super::{Format, error::CODES, rpc::METHODS};

pub const PATH: &str = "/openapi.json";

/// The parts that no descriptor has: the raw push, errors and authentication.
const OUTLINE: &str = include_str!("openapi.json");

pub fn response() -> Response {
    static DOCUMENT: LazyLock<Bytes> = LazyLock::new(|| format!("{:#}\n", document()).into());
    Format::Json.response(DOCUMENT.clone())
}

fn document() -> Value {
    let mut document: Value = serde_json::from_str(OUTLINE).expect("the outline is JSON");
    document["info"]["version"] = env!("CARGO_PKG_VERSION").into();
    let mut schemas = Schemas(Map::new());
    for (path, method) in METHODS.iter() {
        document["paths"][path]["post"] = schemas.operation(&method.descriptor);
    }
    let listed = &mut document["components"]["schemas"];
    listed["ConnectError"]["properties"]["code"]["enum"] = json!(CODES.map(|(_, name, _)| name));
    schemas.0.into_iter().for_each(|(name, schema)| listed[name] = schema);
    document
}

/// The schemas of the messages and enums that have been referred to, by name.
struct Schemas(Map<String, Value>);

impl Schemas {
    fn operation(&mut self, method: &MethodDescriptor) -> Value {
        let mut content = |message| json!({ "application/json": { "schema": self.of_kind(&Kind::Message(message)) } });
        let operation = json!({
            "operationId": method.name(),
            "summary": method.name(),
            "tags": [method.parent_service().name()],
            "requestBody": { "required": true, "content": content(method.input()) },
            "responses": {
                "200": { "description": "The call succeeded.", "content": content(method.output()) },
                "default": { "$ref": "#/components/responses/Error" },
            },
        });
        described(operation, comment(&method.parent_file(), method.path()))
    }

    fn of_field(&mut self, field: &FieldDescriptor) -> Value {
        let schema = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let value = self.of_kind(&entry.map_entry_value_field().kind());
                json!({ "type": "object", "additionalProperties": value })
            }
            kind if field.is_list() => json!({ "type": "array", "items": self.of_kind(&kind) }),
            kind => self.of_kind(&kind),
        };
        described(schema, comment(&field.parent_file(), field.path()))
    }

    fn of_kind(&mut self, kind: &Kind) -> Value {
        let formatted = |kind, format| json!({ "type": kind, "format": format });
        match kind {
            Kind::Message(message) if message.full_name() == "google.protobuf.Duration" => {
                json!({ "type": "string", "pattern": r"^-?[0-9]+(\.[0-9]{1,9})?s$", "examples": ["1.5s"] })
            }
            Kind::Message(message) if message.full_name() == "google.protobuf.Timestamp" => {
                formatted("string", "date-time")
            }
            // No message contains itself.
            Kind::Message(message) => {
                let property =
                    |it: FieldDescriptor| (it.json_name().to_owned(), self.of_field(&it));
                let properties: Map<_, _> = message.fields().map(property).collect();
                let schema = json!({ "type": "object", "properties": properties });
                let comment = comment(&message.parent_file(), message.path());
                self.add(message.full_name(), described(schema, comment))
            }
            Kind::Enum(values) => {
                let file = values.parent_file();
                let (mut names, mut text) = (Vec::new(), comment(&file, values.path()));
                for value in values.values() {
                    names.push(value.name().to_owned());
                    text += &format!("\n- `{}` {}", value.name(), comment(&file, value.path()));
                }
                let schema = json!({ "type": "string", "enum": names });
                self.add(values.full_name(), described(schema, text))
            }
            Kind::String => json!({ "type": "string" }),
            Kind::Bytes => {
                json!({ "type": "string", "format": "byte", "contentEncoding": "base64" })
            }
            Kind::Bool => json!({ "type": "boolean" }),
            Kind::Double | Kind::Float => formatted("number", "double"),
            Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => formatted("integer", "int32"),
            Kind::Uint32 | Kind::Fixed32 => formatted("integer", "uint32"),
            Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => formatted("string", "int64"),
            Kind::Uint64 | Kind::Fixed64 => formatted("string", "uint64"),
        }
    }

    /// Returns a reference to the schema.
    fn add(&mut self, full_name: &str, schema: Value) -> Value {
        let name = full_name.trim_start_matches("keylane.v1.");
        self.0.insert(name.into(), schema);
        json!({ "$ref": format!("#/components/schemas/{name}") })
    }
}

fn described(mut object: Value, description: String) -> Value {
    if !description.is_empty() {
        object["description"] = description.trim().into();
    }
    object
}

/// The comment above the item at `path` in `file`.
fn comment(file: &FileDescriptor, path: &[i32]) -> String {
    let mut locations =
        file.file_descriptor_proto().source_code_info.iter().flat_map(|it| &it.location);
    let text = locations.find(|it| it.path == path).map_or("", |it| it.leading_comments());
    text.lines().map(|line| line.strip_prefix(' ').unwrap_or(line)).collect::<Vec<_>>().join("\n")
}
