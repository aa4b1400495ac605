use super::{super::json_rpc::script::Script, *};

fn greeted(agent: Value, turn: Value, capabilities: Value) -> Script<Acp> {
    let mut acp = Script::start(agent, turn);
    acp.grant("initialize", json!({"protocolVersion": 1, "agentCapabilities": capabilities}));
    acp
}

fn resuming(capabilities: Value) -> Script<Acp> {
    greeted(json!({}), json!({"resume": "s"}), capabilities)
}

fn working(agent: Value) -> Script<Acp> {
    let mut acp = greeted(agent, json!({}), json!({}));
    acp.grant("session/new", json!({"sessionId": "s"}));
    acp
}

fn update(acp: &mut Script<Acp>, kind: &str, mut update: Value) {
    update["sessionUpdate"] = json!(kind);
    acp.notify("session/update", json!({"sessionId": "s", "update": update}));
}

fn chunk(text: &str) -> Value {
    json!({"content": {"type": "text", "text": text}})
}

fn cost(amount: f64, currency: &str) -> Value {
    json!({"used": 1, "size": 9, "cost": {"amount": amount, "currency": currency}})
}

fn request(acp: &mut Script<Acp>) {
    let options = ["allow_always", "allow_once", "reject_once"]
        .map(|kind| json!({"optionId": format!("id of {kind}"), "name": kind, "kind": kind}));
    let params = json!({"sessionId": "s", "toolCall": {"toolCallId": "c"}, "options": options});
    acp.request(7, "session/request_permission", params);
}

#[test]
fn chunks_and_tool_updates_become_lines_whole_thoughts_and_one_call_with_one_result() {
    let mut acp = working(json!({}));
    update(&mut acp, "agent_thought_chunk", chunk("let me "));
    update(&mut acp, "agent_thought_chunk", chunk("see"));
    update(&mut acp, "agent_message_chunk", chunk("on "));
    update(&mut acp, "agent_message_chunk", chunk("it"));
    let input = json!({"command": "ls"});
    update(
        &mut acp,
        "tool_call",
        json!({"toolCallId": "c", "title": "List", "kind": "execute", "rawInput": {}}),
    );
    update(&mut acp, "tool_call_update", json!({"toolCallId": "c", "rawInput": input}));
    let content = json!([{"type": "content", "content": {"type": "text", "text": "no"}}]);
    update(&mut acp, "tool_call_update", json!({"toolCallId": "c", "content": content}));
    for _ in 0..2 {
        update(&mut acp, "tool_call_update", json!({"toolCallId": "c", "status": "failed"}));
    }
    acp.grant("session/prompt", json!({"stopReason": "end_turn"}));
    let expected = [
        Report::Activity(Activity::Conversation { id: "s".into() }),
        Report::Activity(Activity::Thinking { text: "let me see".into() }),
        Report::Output("on ".into()),
        Report::Output("it".into()),
        Report::Output("\n".into()),
        Report::Activity(Activity::ToolCall { id: "c".into(), name: "execute".into(), input }),
        Report::Activity(Activity::ToolResult { id: "c".into(), output: "no".into(), is_error: true }),
        Report::Finished { failure: None },
    ];
    assert_eq!(acp.reports(), expected);
}

#[test]
fn replayed_history_is_neither_output_nor_cost() {
    let mut acp = resuming(json!({"loadSession": true}));
    update(&mut acp, "agent_message_chunk", chunk("old"));
    update(&mut acp, "tool_call", json!({"toolCallId": "c", "title": "Old", "status": "completed"}));
    update(&mut acp, "usage_update", cost(2.0, "USD"));
    assert_eq!(acp.grant("session/load", json!({}))["sessionId"], "s");
    update(&mut acp, "usage_update", cost(2.5, "USD"));
    update(&mut acp, "usage_update", cost(2.5, "USD"));
    update(&mut acp, "usage_update", cost(900.0, "credits"));
    assert_eq!(
        acp.reports(),
        [Report::Activity(Activity::Usage(Usage { cost: Some(0.5), ..Usage::default() }))]
    );
}

#[test]
fn totals_of_tokens_are_reported_as_what_each_turn_added() {
    let mut acp = working(json!({}));
    for (input, output, added) in [(20, 6, (20, 6)), (30, 9, (10, 3))] {
        let usage = json!({"totalTokens": input + output, "inputTokens": input, "outputTokens": output});
        acp.grant("session/prompt", json!({"stopReason": "end_turn", "usage": usage}));
        let added = Usage { input_tokens: added.0, output_tokens: added.1, ..Usage::default() };
        assert!(acp.reports().contains(&Report::Activity(Activity::Usage(added))));
        acp.driver.prompt("more", &mut acp.out);
    }
}

#[test]
fn a_conversation_that_cannot_be_resumed_is_never_replaced() {
    let mut unable = resuming(json!({}));
    let mut failing = resuming(json!({"loadSession": true, "sessionCapabilities": {"resume": {}}}));
    failing.refuse("session/resume", -32602, "Session not found");
    for acp in [&mut unable, &mut failing] {
        assert!(acp.breakage().contains("`berth send /sessions/ID forget_conversation`"));
        assert_eq!(acp.out.messages, [] as [Value; 0]);
    }
}

#[test]
fn a_missing_login_or_another_version_is_named() {
    let mut acp = greeted(json!({}), json!({}), json!({}));
    acp.refuse("session/new", -32000, "Missing API key");
    assert!(acp.breakage().contains("needs a key or a login (Missing API key)"));

    let mut acp = Script::<Acp>::start(json!({}), json!({}));
    acp.grant("initialize", json!({"protocolVersion": 2}));
    assert!(acp.breakage().contains("version 2"));
}

#[test]
fn a_turn_fails_unless_the_agent_came_to_its_end() {
    for reason in ["max_tokens", "max_turn_requests", "refusal", "cancelled", "unheard_of"] {
        let mut acp = working(json!({}));
        acp.grant("session/prompt", json!({"stopReason": reason}));
        assert!(matches!(acp.reports().pop(), Some(Report::Finished { failure: Some(_) })), "{reason}");
    }
    let mut acp = working(json!({}));
    acp.refuse("session/prompt", -32603, "Overloaded");
    assert_eq!(acp.reports(), [Report::Finished { failure: Some("Overloaded".into()) }]);
}

#[test]
fn a_request_is_allowed_once_at_once_unless_the_profile_asks() {
    let selected = |kind| json!({"outcome": "selected", "optionId": format!("id of {kind}")});
    let mut acp = working(json!({}));
    request(&mut acp);
    assert_eq!(acp.sent()["result"]["outcome"], selected("allow_once"));

    let cancelled = json!({"outcome": "cancelled"});
    for (decision, outcome) in [(Decision::Deny, selected("reject_once")), (Decision::Withdrawn, cancelled)] {
        let mut acp = working(json!({"permissions": "ask"}));
        update(
            &mut acp,
            "tool_call",
            json!({"toolCallId": "c", "title": "Remove", "rawInput": {"path": "a"}}),
        );
        request(&mut acp);
        let Some(Report::Asks { handle, tool, input }) = acp.reports().pop() else { panic!("no request") };
        assert_eq!((tool.as_str(), input), ("Remove", json!({"path": "a"})));
        acp.driver.answer(handle, decision, &mut acp.out);
        assert_eq!(acp.sent(), json!({"jsonrpc": "2.0", "id": 7, "result": {"outcome": outcome}}));
    }
}

#[test]
fn an_interrupt_cancels_the_prompt_or_withholds_it() {
    let mut acp = working(json!({}));
    acp.driver.interrupt(&mut acp.out);
    assert_eq!(
        acp.sent(),
        json!({"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": "s"}})
    );

    let mut acp = greeted(json!({}), json!({}), json!({}));
    acp.driver.interrupt(&mut acp.out);
    acp.grant("session/new", json!({"sessionId": "s"}));
    assert_eq!(acp.reports(), [Report::Finished { failure: None }]);
    assert_eq!(acp.out.messages, [] as [Value; 0]);
}

#[test]
fn a_method_that_is_not_offered_gets_an_error() {
    let mut acp = working(json!({}));
    acp.request(3, "fs/read_text_file", json!({"path": "/workspace/a"}));
    let reply = acp.sent();
    assert_eq!((&reply["id"], &reply["error"]["code"]), (&json!(3), &json!(-32601)));
}
