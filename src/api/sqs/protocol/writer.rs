//! Encodes a response's fields as JSON or as XML.

use std::{fmt::Display, io::Write};

use super::{Error, Protocol, is_valid_char};

const XML_HEAD: &str = r#"<?xml version="1.0" encoding="UTF-8"?>"#;
const XML_NAMESPACE: &str = "http://queue.amazonaws.com/doc/2012-11-05/";

pub struct Writer {
    protocol: Protocol,
    bytes: Vec<u8>,
}

impl Writer {
    /// The body of a response to `action`. `result` writes its fields.
    pub fn response(
        protocol: Protocol,
        action: &str,
        request_id: &str,
        result: Option<impl FnOnce(&mut Self)>,
    ) -> Vec<u8> {
        Self::document(protocol, &format!("{action}Response"), |out| match protocol {
            Protocol::Json => result.into_iter().for_each(|result| result(out)),
            Protocol::Query => {
                if let Some(result) = result {
                    out.object(&format!("{action}Result"), result);
                }
                out.object("ResponseMetadata", |out| out.text("RequestId", request_id));
            }
        })
    }

    pub fn error(protocol: Protocol, error: &Error, request_id: &str) -> Vec<u8> {
        Self::document(protocol, "ErrorResponse", |out| match protocol {
            Protocol::Json => {
                out.text("__type", &format!("com.amazonaws.sqs#{}", error.code.shape()));
                out.text("message", &error.message);
            }
            Protocol::Query => {
                out.object("Error", |out| {
                    out.text("Type", error.code.fault());
                    out.text("Code", error.code.name());
                    out.text("Message", &error.message);
                });
                out.text("RequestId", request_id);
            }
        })
    }

    fn document(protocol: Protocol, root: &str, fields: impl FnOnce(&mut Self)) -> Vec<u8> {
        let mut out = Self { protocol, bytes: Vec::with_capacity(4096) };
        match protocol {
            Protocol::Json => out.enclose("{", fields, "}"),
            Protocol::Query => {
                let open = format!(r#"{XML_HEAD}<{root} xmlns="{XML_NAMESPACE}">"#);
                out.enclose(&open, fields, &format!("</{root}>"));
            }
        }
        out.bytes
    }

    pub fn text(&mut self, name: &str, text: &str) {
        self.field(name, |out| out.string(text));
    }

    pub fn optional_text(&mut self, name: &str, text: Option<&str>) {
        if let Some(text) = text {
            self.text(name, text);
        }
    }

    /// A number or a boolean.
    pub fn literal(&mut self, name: &str, value: impl Display) {
        self.field(name, |out| write!(out.bytes, "{value}").expect("a vector takes any bytes"));
    }

    pub fn object(&mut self, name: &str, fields: impl FnOnce(&mut Self)) {
        self.field(name, |out| out.fields(fields));
    }

    /// A list of objects. JSON has the list's `name`, and XML repeats the element `item_name`.
    pub fn objects<T>(
        &mut self,
        (name, item_name): (&str, &str),
        items: impl IntoIterator<Item = T>,
        fields: impl Fn(&mut Self, T),
    ) {
        self.list(name, item_name, items, |out, item| out.fields(|out| fields(out, item)));
    }

    /// A list of strings, with names as for [`Self::objects`].
    pub fn texts(&mut self, (name, item_name): (&str, &str), texts: &[String]) {
        self.list(name, item_name, texts, |out, text| out.string(text));
    }

    /// A map, which is left out if it is empty. XML repeats the element `item_name`, with the key in `key_name`.
    /// `value` writes one value, as a field with the name that it is given.
    pub fn map<K: AsRef<str>, V>(
        &mut self,
        (name, item_name, key_name): (&str, &str, &str),
        entries: &[(K, V)],
        value: impl Fn(&mut Self, &str, &V),
    ) {
        match self.protocol {
            Protocol::Json if entries.is_empty() => {}
            Protocol::Json => self.object(name, |out| {
                entries.iter().for_each(|(key, it)| value(out, key.as_ref(), it));
            }),
            Protocol::Query => self.objects((name, item_name), entries, |out, (key, it)| {
                out.text(key_name, key.as_ref());
                value(out, "Value", it);
            }),
        }
    }

    fn list<T>(
        &mut self,
        name: &str,
        item_name: &str,
        items: impl IntoIterator<Item = T>,
        value: impl Fn(&mut Self, T),
    ) {
        if self.protocol == Protocol::Query {
            return items.into_iter().for_each(|it| self.field(item_name, |out| value(out, it)));
        }
        let values = |out: &mut Self| {
            for item in items {
                out.separate();
                value(out, item);
            }
        };
        self.field(name, |out| out.enclose("[", values, "]"));
    }

    /// In XML, `name` is written as it is, so it must not be a user's text.
    fn field(&mut self, name: &str, value: impl FnOnce(&mut Self)) {
        match self.protocol {
            Protocol::Json => {
                self.separate();
                self.string(name);
                self.enclose(":", value, "");
            }
            Protocol::Query => {
                self.enclose("<", |out| out.raw(name), ">");
                value(self);
                self.enclose("</", |out| out.raw(name), ">");
            }
        }
    }

    fn fields(&mut self, fields: impl FnOnce(&mut Self)) {
        match self.protocol {
            Protocol::Json => self.enclose("{", fields, "}"),
            Protocol::Query => fields(self),
        }
    }

    /// Writes the comma before each JSON value but the first.
    fn separate(&mut self) {
        if !matches!(self.bytes.last(), Some(b'{' | b'[')) {
            self.bytes.push(b',');
        }
    }

    fn string(&mut self, text: &str) {
        if self.protocol == Protocol::Json {
            return serde_json::to_writer(&mut self.bytes, text).expect("a vector takes any bytes");
        }
        let mut written = 0;
        for (at, char) in text.char_indices() {
            let escape = match char {
                '&' => "&amp;",
                '<' => "&lt;",
                '>' => "&gt;",
                '"' => "&quot;",
                // A parser would turn a plain carriage return into a line feed.
                '\r' => "&#xD;",
                _ if is_valid_char(char) => continue,
                // XML cannot hold it in any form. A message's body and attributes never have one.
                _ => "\u{fffd}",
            };
            self.raw(&text[written..at]);
            self.raw(escape);
            written = at + char.len_utf8();
        }
        self.raw(&text[written..]);
    }

    fn enclose(&mut self, open: &str, inside: impl FnOnce(&mut Self), close: &str) {
        self.raw(open);
        inside(self);
        self.raw(close);
    }

    fn raw(&mut self, text: &str) {
        self.bytes.extend_from_slice(text.as_bytes());
    }
}
