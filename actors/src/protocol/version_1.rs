//! Version 1 as running workers speak it. This JSON never changes: a test that fails here means that an
//! upgrade would break their turns.

use std::fmt::Debug;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;

/// An object may have gained fields.
#[track_caller]
fn assert_holds(encoded: &Value, frozen: &Value) {
    let Some(fields) = frozen.as_object() else { return assert_eq!(encoded, frozen) };
    for (field, value) in fields {
        assert_holds(encoded.get(field).unwrap_or_else(|| panic!("{field} is gone")), value);
    }
}

/// It decodes, even with a field that only a newer build knows, and every field is still sent as it was.
#[track_caller]
fn assert_frozen<T: DeserializeOwned + Serialize + PartialEq + Debug>(text: &str) {
    let mut frozen: Value = serde_json::from_str(text).unwrap();
    let decoded: T = serde_json::from_str(text).unwrap();
    assert_holds(&serde_json::to_value(&decoded).unwrap(), &frozen);
    frozen["from_the_future"] = json!({"nested": [1]});
    assert_eq!(serde_json::from_value::<T>(frozen).unwrap(), decoded);
}

#[test]
fn an_idle_status_still_reads_as_idle() {
    let idle = r#"{"protocol":1,"build":"0123456789abcdef","process_running":true,"run_token":2,
        "started_with":"ab","turn_active":false,"turn_key":null,"turn_first_seq":null,"self_wake_active":false,
        "background_tasks":0,"execs":0,"terminal_alive":false,"install_running":false,"last_seq":9,
        "spool_error":null}"#;
    assert_frozen::<WorkerStatus>(idle);
    let status: WorkerStatus = serde_json::from_str(idle).unwrap();
    assert_eq!((status.protocol, status.busy_with()), (Some(VERSION), None));
    assert_frozen::<WorkerStatus>(
        r#"{"turn_active":true,"turn_key":"k","turn_first_seq":4,"spool_error":"full"}"#,
    );
}

#[test]
fn requests_and_their_replies_keep_their_form() {
    assert_frozen::<StartTurn>(
        r#"{"key":"k","turn":1,"prompt":"p","agent":{"driver":"shell","command":[],"env":{}}}"#,
    );
    assert_frozen::<AgentLaunch>(r#"{"driver":"stream-json","command":["agent","-p"],"env":{"A":"b"}}"#);
    assert_frozen::<InterruptTurn>(r#"{"key":"k"}"#);
    assert_frozen::<KillAgent>(r#"{"run_token":3}"#);
    assert_frozen::<ExecCommand>(r#"{"argv":["ls"],"env":{"A":"b"},"workdir":"src"}"#);
    let admissions: [Admission; 3] = serde_json::from_str(r#"["started","known","busy"]"#).unwrap();
    assert_eq!(admissions, [Admission::Started, Admission::Known, Admission::Busy]);
}

fn event(fields: &str) -> String {
    format!(r#"{{"seq":7,"time":"2027-01-02T03:04:05.678Z",{fields}}}"#)
}

#[test]
fn every_event_keeps_its_form() {
    for fields in [
        r#""type":"turn_started","key":"k","turn":1"#,
        r#""type":"turn_started","key":"self-woken-1","turn":null"#,
        r#""type":"output","turn":1,"stream":"stdout","text":"é\n""#,
        r#""type":"output","turn":null,"stream":"stderr","text":"e""#,
        r#""type":"turn_finished","key":"k","outcome":"completed","exit_code":0,"reason":null"#,
        r#""type":"turn_finished","key":"k","outcome":"failed","exit_code":1,"reason":"r""#,
        r#""type":"turn_finished","key":"k","outcome":"interrupted","exit_code":null,"reason":null"#,
        r#""type":"gap","reason":"spool_full""#,
        r#""type":"gap","reason":"disk_full""#,
        r#""type":"gap","reason":"event_too_large""#,
        r#""type":"notice","text":"n""#,
    ] {
        assert_frozen::<WorkerEvent>(&event(fields));
    }
}

#[test]
fn an_unknown_event_keeps_its_number_and_an_unknown_gap_is_still_a_gap() {
    let decode = |fields| serde_json::from_str::<WorkerEvent>(&event(fields)).unwrap();
    let unknown = decode(r#""type":"from_the_future","turn":"of another type""#);
    assert_eq!((unknown.seq, unknown.kind), (7, WorkerEventKind::Unknown));
    let gap = decode(r#""type":"gap","reason":"from_the_future""#);
    assert_eq!(gap.kind, WorkerEventKind::Gap { reason: GapReason::Lost });
}
