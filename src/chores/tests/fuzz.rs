//! Whatever a container leaves as the result of a chore.

use std::fs;

use berth_actors::chore::Report;

use crate::{
    chores::{Results, Taken},
    fuzz::{assert_one_short_line, cases},
};

const REPORTS: [&str; 7] = [
    r#"{"Finished":[{"report":"done"},"Yes"]}"#,
    r#"{"Finished":[{"report":"committed","commit":"0123456789abcdef0123456789abcdef01234567","summary":"2 files"},"No"]}"#,
    r#"{"Finished":[{"report":"bundled","commit":"0123456789abcdef0123456789abcdef01234567"},"Yes"]}"#,
    r#"{"Finished":[{"report":"unsaved","findings":["2 commits","a stash"]},"No"]}"#,
    r#"{"Finished":[{"report":"inspected","inspection":{"head":null,"status":[" M a"],"files":["a"],"truncated":false}},"No"]}"#,
    r#"{"Failed":"a merge is in progress"}"#,
    r#""NoGit""#,
];

#[test]
fn a_report_is_tame_or_counts_as_none_and_is_always_cleared_away() {
    let run_dir = tempfile::tempdir().unwrap();
    let (results, mut reports) = (Results::named(run_dir.path(), "key"), 0);
    for case in cases(&REPORTS, &["--upload-pack=x", "HEAD", &"\"x\",".repeat(100), &"x".repeat(5000)], 1500)
    {
        fs::write(run_dir.path().join("chore-key.report"), &*case).unwrap();
        fs::write(run_dir.path().join("chore-key.artifact"), "").unwrap();
        let taken = results.take();
        assert_eq!(fs::read_dir(&run_dir).unwrap().count(), 0);
        let Taken::Result(result) = taken else { continue };
        reports += 1;
        let (commit, phrases) = match result.map(|finished| finished.report) {
            Ok(Report::Committed { commit, summary }) => (Some(commit), vec![summary]),
            Ok(Report::Bundled { commit }) => (Some(commit), vec![]),
            Ok(Report::Unsaved { findings }) => (None, findings),
            Ok(_) => continue,
            Err(error) => (None, vec![error.message]),
        };
        // A commit's id becomes an argument of git on the host.
        assert!(commit.is_none_or(|commit| commit.to_string().bytes().all(|byte| byte.is_ascii_hexdigit())));
        assert!(phrases.len() <= 20);
        phrases.iter().for_each(|phrase| assert_one_short_line(phrase));
    }
    assert!(reports > 0);
}
