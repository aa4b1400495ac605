//! The API as an OpenAPI document. Each message's part comes from the definition that the daemon itself uses.

use berth_actors::{
    catalog,
    lifecycle::LifecycleEvent,
    model::{Error, Event},
    runtime::MessageHelp,
};
use serde_json::{Map, Value, json};

use super::JSON_LINES;

const DESCRIPTION: &str = "Berth's control API. On the control socket, the socket's mode admits the caller. On TCP, \
    each request needs the token. Ignore fields, event types and error codes that you don't know.";

#[derive(Default)]
struct Document {
    paths: Map<String, Value>,
    schemas: Map<String, Value>,
}

impl Document {
    /// Moves the definitions of a JSON Schema into the document's own.
    fn adopt(&mut self, schema: &Value) -> Value {
        let moved = schema.to_string().replace("\"#/$defs/", "\"#/components/schemas/");
        let mut schema: Map<_, _> = serde_json::from_str(&moved).unwrap_or_default();
        schema.shift_remove("$schema");
        if let Some(Value::Object(definitions)) = schema.shift_remove("$defs") {
            for (name, definition) in definitions {
                let earlier = self.schemas.insert(name.clone(), definition);
                debug_assert!(
                    earlier.is_none_or(|earlier| earlier == self.schemas[&name]),
                    "two types are called {name}"
                );
            }
        }
        schema.into()
    }

    fn named(&mut self, name: &str, schema: Value) -> Value {
        let schema = self.adopt(&schema);
        self.schemas.insert(name.into(), schema);
        json!({ "$ref": format!("#/components/schemas/{name}") })
    }

    fn add(&mut self, method: &str, path: &str, id: &str, mut operation: Value) {
        let varying = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let in_path = varying.map(|name| {
            let schema = json!({ "type": "string", "pattern": "^[A-Za-z0-9][A-Za-z0-9._-]*$" });
            json!({ "name": name, "in": "path", "required": true, "schema": schema })
        });
        let others = operation["parameters"].as_array().cloned().unwrap_or_default();
        operation["parameters"] = in_path.chain(others).collect();
        operation["operationId"] = id.into();
        operation["responses"]["default"] = json!({ "$ref": "#/components/responses/Error" });
        self.paths.entry(path).or_insert(json!({}))[method] = operation;
    }

    fn add_message(&mut self, actor: &catalog::Entry, message: &MessageHelp) {
        let MessageHelp { name, description, arguments, reply, example } = message;
        let body = json!({ "application/json": { "schema": self.adopt(arguments), "example": example } });
        let operation = json!({
            "tags": [actor.kind],
            "description": description,
            "requestBody": { "required": arguments["required"].is_array(), "content": body },
            "responses": ok("The reply.", "application/json", self.adopt(reply)),
        });
        let path = format!("/v1/actors{}/{name}", actor.path.trim_end_matches('/'));
        self.add("post", &path, &format!("{}_{name}", actor.kind), operation);
    }

    fn add_streams(&mut self) {
        let (event, lifecycle) = (catalog::schema::<Event>(), catalog::schema::<LifecycleEvent>());
        let events = |item: Value| {
            let text = json!({ "schema": { "type": "string" }, "x-itemSchema": item });
            let description = "Server-sent events, or with that Accept header a JSON object on each line. A stream \
                that is cut short lacks its last chunk.";
            json!({ "200": { "description": description, "content": { "text/event-stream": text, JSON_LINES: text } } })
        };
        let transcript = json!({
            "description": "A session's transcript.",
            "parameters": [
                query("since", "Begin after this seq.", json!({ "type": "integer", "minimum": 0, "maximum": u64::MAX })),
                query("follow", "Stay open for later events.", json!({ "type": "boolean" })),
                { "name": "Last-Event-ID", "in": "header", "schema": { "type": "string", "pattern": "^[0-9]{1,19}$" } },
            ],
            "responses": events(self.named("Event", event)),
        });
        self.add("get", "/v1/sessions/{session}/events", "transcript", transcript);
        let all = json!({
            "description": "What happens to any session from now on. Connect, and then list the sessions.",
            "responses": events(self.named("LifecycleEvent", lifecycle)),
        });
        self.add("get", "/v1/events", "lifecycle", all);
        let mut path = query("path", "An actor's path.", json!({ "type": "string" }));
        path["required"] = true.into();
        let trace = json!({
            "description": "An actor's messages as they pass.",
            "parameters": [path, query("recursive", "Those of the actors below it too.", json!({ "type": "boolean" }))],
            "responses": ok("A JSON object on each line.", JSON_LINES, json!({ "type": "string" })),
        });
        self.add("get", "/v1/trace", "trace", trace);
    }

    fn add_exec(&mut self) {
        let header = |name: &str, value: &str| json!({ "name": name, "in": "header", "required": true, "schema": { "const": value } });
        let exec = json!({
            "description": "A connection for one command or terminal. It wakes the session.",
            "parameters": [header("Connection", "upgrade"), header("Upgrade", super::exec::PROTOCOL)],
            "responses": { "101": { "description": "Frames follow in both directions, as the manual's page on the API describes." } },
        });
        self.add("get", "/v1/sessions/{session}/exec", "exec_connection", exec);
    }

    fn add_bulk(&mut self) {
        let (text, bytes) = (json!({ "type": "string" }), json!({ "type": "string", "format": "binary" }));
        let diff = json!({
            "description": "The session's work as a patch.",
            "parameters": [query("stat", "Only a summary.", json!({ "type": "boolean" }))],
            "responses": ok("The patch.", "text/x-diff", bytes.clone()),
        });
        self.add("get", "/v1/sessions/{session}/diff", "diff", diff);
        let logs = json!({
            "description": "The output of the session's services, as lines of {time, service, stream, text}.",
            "parameters": [
                query("service", "Only this service.", text.clone()),
                query("tail", "Begin with only this many lines of each log.", json!({ "type": "integer" })),
                query("after", "Only lines from after this time.", text.clone()),
                query("follow", "Keep sending new lines.", json!({ "type": "boolean" })),
            ],
            "responses": ok("JSON lines. An empty one is a heartbeat.", super::JSON_LINES, text.clone()),
        });
        self.add("get", "/v1/sessions/{session}/logs", "service_logs", logs);
        let mut export = json!({
            "description": "The session's branch as a git bundle. The header Berth-Commit names its tip.",
            "parameters": [query("have", "Commits that the receiver has, with commas between.", text.clone())],
            "responses": ok("The bundle.", "application/x-git-bundle", bytes.clone()),
        });
        export["responses"]["204"] = json!({ "description": "The receiver has it all." });
        self.add("post", "/v1/sessions/{session}/export", "export", export);
        let metrics = json!({ "description": "Prometheus metrics.", "responses": ok("In the text format.", "text/plain", text.clone()) });
        self.add("get", "/metrics", "metrics", metrics);
        let mut repo = query("repo", "The repository's absolute path.", text.clone());
        repo["required"] = true.into();
        let upload = json!({
            "description": "Lend the daemon a local repository that it can't read, as a git bundle.",
            "parameters": [repo],
            "requestBody": { "content": { "application/octet-stream": { "schema": bytes } } },
            "responses": ok("A ticket for the `uploads` of an `open`.", "application/json", text),
        });
        self.add("post", "/v1/uploads", "upload", upload);
    }
}

fn query(name: &str, description: &str, schema: Value) -> Value {
    json!({ "name": name, "in": "query", "description": description, "schema": schema })
}

fn ok(description: &str, media_type: &str, schema: Value) -> Value {
    json!({ "200": { "description": description, "content": { media_type: { "schema": schema } } } })
}

pub fn document() -> Value {
    let mut document = Document::default();
    for actor in catalog::all() {
        (actor.messages)().iter().for_each(|message| document.add_message(&actor, message));
    }
    document.add_streams();
    document.add_exec();
    document.add_bulk();
    let error = document.named("Error", catalog::schema::<Error>());
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Berth", "version": env!("CARGO_PKG_VERSION"), "description": DESCRIPTION },
        "security": [{ "token": [] }],
        "paths": document.paths,
        "components": {
            "schemas": document.schemas,
            "responses": { "Error": ok("A refusal or a failure.", "application/json", error)["200"] },
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
        },
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_reference_resolves_and_every_operation_has_its_own_id() {
        let document = document();
        let text = document.to_string();
        for reference in text.split("\"$ref\":\"#").skip(1).filter_map(|rest| rest.split('"').next()) {
            assert!(document.pointer(reference).is_some(), "{reference}");
        }
        let operations = document["paths"]
            .as_object()
            .unwrap()
            .values()
            .flat_map(|path| path.as_object().unwrap().values());
        let ids: Vec<_> = operations.map(|operation| operation["operationId"].as_str().unwrap()).collect();
        assert!(ids.contains(&"session_prompt") && ids.iter().collect::<HashSet<_>>().len() == ids.len());
    }
}
