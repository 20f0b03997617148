//! Commands and their answers.

use nchan_protocol::command::{Action, Command, parse};
use nchan_protocol::{MessageId, Position};

use crate::bytes;

fn read(text: &str) -> Result<Command<'_>, String> {
    parse(text.as_bytes()).1
}

/// The payload of a short frame.
fn answer(write: impl FnOnce(&mut Vec<u8>)) -> String {
    String::from_utf8(bytes(write)[2..].into()).unwrap()
}

#[test]
fn a_subscription_may_resume() {
    let id = Position::from(MessageId { time: 17, tag: 3 });
    for (member, after) in [
        ("", None),
        (r#","after":null"#, None),
        (r#","after":"17:3""#, Some(id)),
    ] {
        let text = format!(
            "\r\n {{\"channel\": \"\\u00e9\", \"x\": [], \"type\": \"subscribe\"{member}}} "
        );
        let expected = Command {
            channel: "é".into(),
            action: Action::Subscribe {
                after,
                presence: None,
            },
        };
        assert_eq!(read(&text), Ok(expected));
    }
}

#[test]
fn data_is_text_bytes_or_json() {
    for (members, body, content_type) in [
        (r#""data":"a\nb""#, &b"a\nb"[..], ""),
        (r#""data":"""#, b"", ""),
        (
            r#""data": {"n": 1.10}"#,
            br#"{"n": 1.10}"#,
            "application/json",
        ),
        (r#""data":false,"content_type":"x/y""#, b"false", "x/y"),
        (r#""data_base64":"/wA=""#, b"\xff\0", ""),
    ] {
        let text = format!(r#"{{"type":"publish","channel":"a",{members}}}"#);
        let Action::Publish(post) = read(&text).unwrap().action else {
            panic!("{members}");
        };
        let message = post.message();
        assert_eq!(
            (message.body, message.content_type),
            (body, content_type.as_bytes())
        );
    }
}

#[test]
fn a_refusal_names_its_cause() {
    let deep = "[".repeat(100_000);
    for text in [
        "",
        "null",
        "[]",
        "{",
        "{} {}",
        &format!(r#"{{"ref":{deep}"#),
    ] {
        assert_eq!(read(text).unwrap_err(), "a command must be a JSON object");
    }
    for (members, cause) in [
        (r#""channel":"a""#, "type"),
        (r#""type":"Subscribe","channel":"a""#, "type"),
        (r#""type":"subscribe""#, "channel"),
        (r#""type":"subscribe","channel":"""#, "channel"),
        (r#""type":"subscribe","channel":7"#, "channel"),
        (r#""type":"subscribe","channel":"a\r\nX: y""#, "channel"),
        (r#""type":"subscribe","channel":"\ud800""#, "channel"),
        (
            r#""type":"subscribe","channel":"a","after":"soon""#,
            "after",
        ),
        (
            r#""type":"subscribe","channel":"a","after":"1:[0],-""#,
            "after",
        ),
        (r#""type":"publish","channel":"a""#, "data"),
        (
            r#""type":"publish","channel":"a","data":"","data_base64":"""#,
            "data",
        ),
        (
            r#""type":"publish","channel":"a","data_base64":"!""#,
            "data_base64",
        ),
        (
            r#""type":"publish","channel":"a","data":"","event":"\n""#,
            "event",
        ),
    ] {
        let reason = read(&format!("{{{members}}}")).unwrap_err();
        assert!(
            reason.contains(&format!("\"{cause}\"")),
            "{members}: {reason}"
        );
    }
}

#[test]
fn an_answer_repeats_the_ref_as_it_was_written() {
    let (reference, _) = parse(br#"{"ref": 18446744073709551617 }"#);
    assert_eq!(
        answer(|out| reference.refuse(400, "a \"b\"", out)),
        r#"{"type":"error","ref":18446744073709551617,"status":400,"reason":"a \"b\""}"#
    );
    assert_eq!(
        answer(|out| reference.confirm(Some(&Position::waiting_since(17)), out)),
        r#"{"type":"ok","ref":18446744073709551617,"id":"0:17"}"#
    );
    assert_eq!(
        answer(|out| parse(b"{}").0.confirm(None, out)),
        r#"{"type":"ok"}"#
    );
}

#[test]
fn a_long_ref_is_refused_and_not_repeated() {
    let with_ref = |bytes: usize| {
        let reference = "1".repeat(bytes);
        let text = format!(r#"{{"type":"unsubscribe","channel":"a","ref":{reference}}}"#);
        let (reference, command) = parse(text.as_bytes());
        (reference, command.map(drop))
    };
    assert!(with_ref(1024).1.is_ok());
    let (reference, command) = with_ref(1025);
    assert_eq!(
        command.unwrap_err(),
        "\"ref\" must not have more than 1024 bytes"
    );
    assert_eq!(
        answer(|out| reference.confirm(None, out)),
        r#"{"type":"ok"}"#
    );
}

#[test]
fn a_name_may_have_escapes_and_its_last_value_counts() {
    let command = read(r#"{"type":"unsubscribe","channel":"a","ch\u0061nnel":"b"}"#);
    assert_eq!(command.unwrap().channel, "b");
}
