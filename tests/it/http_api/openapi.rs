//! The OpenAPI document describes what the server does.

use serde_json::{Value, json};

use super::{PULL, PUSH, client::Http, unary_methods};
use crate::support::Embedded;

fn resolve<'a>(document: &'a Value, schema: &'a Value) -> &'a Value {
    let Some(reference) = schema["$ref"].as_str() else { return schema };
    document.pointer(&reference[1..]).unwrap_or_else(|| panic!("{reference} is missing"))
}

/// Whether `value` has only the fields, and the types, that `schema` describes.
fn fits(document: &Value, schema: &Value, value: &Value) -> bool {
    let schema = resolve(document, schema);
    match (schema["type"].as_str().unwrap_or_default(), value) {
        ("object", Value::Object(fields)) => fields.iter().all(|(name, value)| {
            let field = schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]);
            fits(document, field, value)
        }),
        ("array", Value::Array(items)) => {
            items.iter().all(|it| fits(document, &schema["items"], it))
        }
        ("string", Value::String(_)) | ("boolean", Value::Bool(_)) => true,
        ("integer" | "number", Value::Number(_)) => true,
        _ => false,
    }
}

#[tokio::test]
async fn document_has_every_call_with_its_comments_and_fits_the_replies() {
    let server = Embedded::start().await;
    let mut http = Http::connect(server.address()).await;
    let document = http.send("GET", "/openapi.json", &[], "").await.ok();
    let mut paths: Vec<_> = unary_methods().into_iter().map(|(path, _)| path).collect();
    paths.sort();
    paths.insert(0, "/v1/queues/{queue}/events".into());
    assert_eq!(Vec::from_iter(document["paths"].as_object().unwrap().keys().cloned()), paths);
    let description = |value: &Value| value["description"].as_str().unwrap().to_owned();
    assert!(description(&document["paths"][PUSH]["post"]).starts_with("Appends events"));
    let event = &document["components"]["schemas"]["Event"]["properties"];
    assert!(description(&event["dedupId"]).contains("dedup_window"));

    let schema = |path: &str| {
        &document["paths"][path]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    };
    let push = json!({ "queue": "q", "events": [{ "key": "a", "payload": "eA==", "headers": { "a": "b" } }] });
    let pushed = http.call(PUSH, push).await;
    assert!(fits(&document, schema(PUSH), &pushed) && !fits(&document, schema(PULL), &pushed));
    for method in ["WorkerService/Pull", "AdminService/GetQueue", "AdminService/ListKeys"] {
        let path = format!("/keylane.v1.{method}");
        let reply = http.call(&path, json!({ "queue": "q" })).await;
        assert!(reply != json!({}) && fits(&document, schema(&path), &reply), "{path}: {reply}");
    }
}
