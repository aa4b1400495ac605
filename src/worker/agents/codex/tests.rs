use super::{super::json_rpc::script::Script, *};

fn with_key() -> Value {
    json!({"secrets": {"OPENAI_API_KEY": "dummy"}})
}

/// Up to the call of `turn/start`.
fn opened(agent: Value) -> Script<Codex> {
    let mut codex = Script::start(agent, with_key());
    codex.grant("initialize", json!({}));
    assert_eq!(codex.grant("account/login/start", json!({}))["apiKey"], "dummy");
    codex.grant("thread/start", json!({"thread": {"id": "t"}}));
    codex
}

fn working(agent: Value) -> Script<Codex> {
    let mut codex = opened(agent);
    codex.grant("turn/start", json!({"turn": {"id": "1"}}));
    codex.notify("turn/started", turn("t", "inProgress"));
    codex
}

fn turn(thread: &str, status: &str) -> Value {
    json!({"threadId": thread, "turn": {"id": "1", "status": status}})
}

fn item(item: Value) -> Value {
    json!({"threadId": "t", "turnId": "1", "item": item})
}

fn error(kind: Value, will_retry: bool) -> Value {
    json!({"threadId": "t", "willRetry": will_retry, "error": {"message": "no", "codexErrorInfo": kind}})
}

#[test]
fn a_turns_items_become_output_thoughts_and_tool_events() {
    let mut codex = working(json!({}));
    let call =
        json!({"type": "mcpToolCall", "id": "c", "server": "s", "tool": "find", "arguments": {"q": 1}});
    codex.notify("item/completed", item(json!({"type": "userMessage", "id": "u"})));
    codex.notify("item/completed", item(json!({"type": "reasoning", "id": "r", "summary": ["a", "b"]})));
    codex.notify("item/started", item(call.clone()));
    let mut failed = call;
    (failed["status"], failed["error"]) = (json!("failed"), json!({"message": "gone"}));
    codex.notify("item/completed", item(failed));
    codex.notify("item/completed", item(json!({"type": "agentMessage", "id": "m", "text": "done"})));
    codex.notify("turn/completed", turn("t", "completed"));
    let expected = [
        Report::Activity(Activity::Conversation { id: "t".into() }),
        Report::Activity(Activity::Thinking { text: "a\nb".into() }),
        Report::Activity(Activity::ToolCall {
            id: "c".into(),
            name: "s.find".into(),
            input: json!({"q": 1}),
        }),
        Report::Activity(Activity::ToolResult { id: "c".into(), output: "gone".into(), is_error: true }),
        Report::Output("done\n".into()),
        Report::Finished { failure: None },
    ];
    assert_eq!(codex.reports(), expected);
}

#[test]
fn the_profiles_arguments_win_over_the_defaults_and_choose_the_model() {
    let command = json!({"command": ["codex", "-c", "analytics.enabled=true", "--model", "small"]});
    let mut codex = Script::<Codex>::start(command, with_key());
    let line = codex.arguments.join(" ");
    assert!(!line.contains("analytics.enabled=false") && !line.contains("dummy"), "{line}");
    assert!(line.ends_with("-c cli_auth_credentials_store=ephemeral app-server"), "{line}");
    codex.grant("initialize", json!({}));
    codex.grant("account/login/start", json!({}));
    assert_eq!(codex.sent()["params"], json!({"approvalPolicy": "never", "model": "small"}));
}

#[test]
fn no_key_is_a_failure_only_if_there_is_no_login_and_the_provider_needs_one() {
    let after = |account: Value, is_needed: bool| {
        let mut codex = Script::<Codex>::start(json!({}), json!({}));
        codex.grant("initialize", json!({}));
        codex.grant("account/read", json!({"account": account, "requiresOpenaiAuth": is_needed}));
        codex
    };
    assert!(after(Value::Null, true).breakage().contains("set OPENAI_API_KEY"));
    assert_eq!(after(Value::Null, false).sent()["method"], "thread/start");
    assert_eq!(after(json!({"type": "chatgpt"}), true).sent()["method"], "thread/start");
}

#[test]
fn a_failed_resume_starts_no_new_thread() {
    let mut codex = Script::<Codex>::start(json!({}), json!({"resume": "old"}));
    codex.grant("initialize", json!({}));
    codex.out.messages.remove(0);
    codex.grant("account/read", json!({}));
    codex.refuse("thread/resume", -32600, "no rollout found");
    assert!(codex.breakage().contains("forget_conversation"));
    assert_eq!(codex.out.messages, [] as [Value; 0]);
}

#[test]
fn usage_that_is_replayed_or_repeated_is_not_counted() {
    let mut codex = working(json!({}));
    for (turn, total) in [("earlier", 30), ("1", 40), ("1", 40)] {
        let last = json!({"inputTokens": 10, "cachedInputTokens": 4, "outputTokens": 3});
        let usage = json!({"total": {"inputTokens": total}, "last": last});
        codex.notify(
            "thread/tokenUsage/updated",
            json!({"threadId": "t", "turnId": turn, "tokenUsage": usage}),
        );
    }
    let once = Usage { input_tokens: 10, cached_input_tokens: 4, output_tokens: 3, cost: None };
    assert_eq!(codex.reports(), [Report::Activity(Activity::Usage(once))]);
}

#[test]
fn an_early_interrupt_waits_for_its_turn_or_withholds_the_prompt() {
    let mut codex = opened(json!({}));
    codex.driver.interrupt(&mut codex.out);
    codex.grant("turn/start", json!({"turn": {"id": "1"}}));
    codex.notify("turn/started", turn("t", "inProgress"));
    assert_eq!(codex.grant("turn/interrupt", json!({})), json!({"threadId": "t", "turnId": "1"}));

    let mut codex = Script::<Codex>::start(json!({}), with_key());
    codex.driver.interrupt(&mut codex.out);
    assert_eq!(codex.reports(), [Report::Finished { failure: None }]);
    codex.grant("initialize", json!({}));
    codex.grant("account/login/start", json!({}));
    codex.grant("thread/start", json!({"thread": {"id": "t"}}));
    assert_eq!(codex.sent()["method"], "initialized");
}

#[test]
fn a_request_to_change_files_shows_the_change_and_can_be_denied_or_retracted() {
    let mut codex = working(json!({"permissions": "ask"}));
    let changes = json!([{"path": "/workspace/a", "diff": "x\n"}]);
    codex.notify("item/started", item(json!({"type": "fileChange", "id": "c", "changes": changes})));
    codex.request(0, "item/fileChange/requestApproval", json!({"itemId": "c"}));
    let Some(Report::Asks { handle, input, .. }) = codex.reports().pop() else { panic!("no request") };
    assert_eq!(input["changes"], changes);
    codex.driver.answer(handle, Decision::Deny, &mut codex.out);
    assert_eq!(codex.sent()["result"], json!({"decision": "decline"}));

    codex.request(1, "item/commandExecution/requestApproval", json!({"command": "ls"}));
    for id in [0, 1] {
        codex.notify("serverRequest/resolved", json!({"requestId": id}));
    }
    assert_eq!(codex.reports()[1..], [Report::Retracts { handle: json!(1) }]);

    codex.request(2, "item/tool/requestUserInput", json!({}));
    assert_eq!(codex.sent()["error"]["code"], -32601);
}

#[test]
fn warnings_and_rate_limits_end_no_turn_but_a_rejected_key_does() {
    let mut codex = working(json!({}));
    let limits = json!({"primary": {"usedPercent": 100, "resetsAt": 60}, "secondary": {"usedPercent": 9, "resetsAt": 99}});
    codex.notify("warning", json!({"message": "careful"}));
    codex.notify("error", error(json!("serverOverloaded"), true));
    codex.notify("account/rateLimits/updated", json!({"rateLimits": limits}));
    codex.notify("error", error(json!({"responseTooManyFailedAttempts": {"httpStatusCode": 429}}), false));
    let resets_at = Timestamp::from_second(60).ok();
    let expected = [
        Report::Notice("careful".into()),
        Report::Notice("Codex will try again: no".into()),
        Report::Activity(Activity::RateLimited { message: "no".into(), resets_at }),
    ];
    assert_eq!(codex.reports(), expected);
    codex.notify("error", error(json!({"responseStreamDisconnected": {"httpStatusCode": 401}}), true));
    assert!(codex.breakage().contains("OPENAI_API_KEY was rejected"));
}

#[test]
fn a_sub_agent_is_a_background_task_and_an_unasked_turn_is_reported() {
    let mut codex = working(json!({}));
    codex.notify("turn/started", turn("other", "inProgress"));
    codex.notify("turn/completed", turn("t", "completed"));
    codex.notify("turn/completed", turn("other", "completed"));
    codex.notify("turn/started", turn("t", "inProgress"));
    let finished = Report::Finished { failure: None };
    assert_eq!(
        codex.reports(),
        [Report::BackgroundTasks(1), finished, Report::BackgroundTasks(0), Report::Working]
    );
}

#[test]
fn a_cost_bound_gets_a_notice_that_it_cannot_hold() {
    let reports = Script::<Codex>::start(json!({}), json!({"bounds": {"cost": 1.0}})).reports();
    assert!(matches!(&reports[..], [Report::Notice(text)] if text.contains("max_cost")), "{reports:?}");
}
