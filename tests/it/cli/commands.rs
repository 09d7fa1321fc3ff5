//! `keylane work` ends all of a command's processes before it retries the event. Failures that the
//! event did not cause use no attempt.

use std::fs::File;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};

use super::{Fixture, assert_contains, finish, signal, until_file};
use crate::support::{eventually, within};

/// A shell condition: the process whose id is in the file `name` is neither gone nor a zombie.
pub fn is_alive(name: &str) -> String {
    format!("grep -qs ') [^Z] ' /proc/$(cat {name})/stat")
}

/// A script that ignores SIGTERM, writes its id to the file `name`, and lasts as long as the test.
pub fn stubborn_script(name: &str) -> String {
    format!("trap '' TERM; echo $$ > {name}; {}", until_file("never"))
}

impl Fixture {
    /// Waits until the process whose id is in the file `name` has one of these states. A process
    /// that no longer exists counts as `Z`.
    async fn wait_for_state(&self, name: &str, states: &str) {
        let stat = format!("/proc/{}/stat", self.written(name).await.trim());
        eventually(&format!("{name} to be in a state of {states}"), async || {
            let stat = std::fs::read_to_string(&stat).unwrap_or(") Z".into());
            states.contains(stat.rsplit_once(") ")?.1.chars().next()?).then_some(())
        })
        .await;
    }

    async fn assert_no_attempt_is_used(&self) {
        let events = self.json("peek q --all").await;
        let events = events.as_array().unwrap();
        assert!(!events.is_empty() && events.iter().all(|it| it["attempt"] == 1), "{events:?}");
        assert_eq!(self.json("queue show q").await["dead"], 0);
    }
}

/// A worker whose command has a child that ignores SIGTERM.
async fn worker_that_ignores_sigterm(fixture: &Fixture) -> Child {
    fixture.push("a:1").await;
    fixture.write("child.sh", stubborn_script("child"));
    let worker = fixture.work("", "sh child.sh & wait");
    fixture.written("child").await;
    worker
}

#[tokio::test]
async fn a_lost_lease_ends_the_whole_process_group() {
    let fixture = Fixture::start().await;
    let worker = worker_that_ignores_sigterm(&fixture).await;
    fixture.ok("key purge q a --yes").await;
    fixture.wait_for_state("child", "Z").await;
    signal(&worker, Signal::TERM);
    let finished = finish(worker).await;
    assert_contains(&finished.err, &["lease is lost"]);
    finished.ok();
}

#[tokio::test]
async fn a_reader_that_has_stalled_keeps_no_command_from_being_ended() {
    let fixture = Fixture::start().await;
    fixture.push("a:1").await;
    let _worker = fixture.work("", "yes & yes >&2 & echo $! > child; wait");
    fixture.wait_for_state("child", "S").await;
    fixture.ok("key purge q a --yes").await;
    fixture.wait_for_state("child", "Z").await;
}

#[tokio::test]
async fn a_killed_worker_takes_its_commands_with_it() {
    let fixture = Fixture::start().await;
    let worker = worker_that_ignores_sigterm(&fixture).await;
    signal(&worker, Signal::KILL);
    fixture.wait_for_state("child", "Z").await;
}

#[tokio::test]
async fn a_worker_that_is_killed_while_it_starts_a_command_takes_that_too() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set handover=on-disconnect").await;
    for round in 0..5 {
        fixture.push("a:1").await;
        let script = format!("echo $$ > {round}.id; kill -9 $PPID; {}", until_file("never"));
        assert_eq!(finish(fixture.work("", &script)).await.status, None);
        fixture.wait_for_state(&format!("{round}.id"), "Z").await;
        fixture.ok("key purge q a --yes").await;
    }
}

#[tokio::test]
async fn a_suspended_worker_has_its_commands_suspended_too() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set lease_timeout=5m --set handover_grace=5m").await;
    fixture.push("a:1").await;
    // Run the loop in a child, because a shell that is inside `vfork` does not show as stopped.
    let script = format!("({}) & echo $$ >> id; wait", until_file("go"));
    let worker = fixture.work("--until-empty", &script);
    fixture.written("id").await;
    signal(&worker, Signal::STOP);
    fixture.wait_for_state("id", "T").await;
    fixture.write("go", "");
    signal(&worker, Signal::CONT);
    finish(worker).await.ok();
    assert_eq!(fixture.read("id").lines().count(), 1);
}

#[tokio::test]
async fn a_second_signal_ends_commands_at_once() {
    let fixture = Fixture::start().await;
    let worker = worker_that_ignores_sigterm(&fixture).await;
    signal(&worker, Signal::TERM);
    fixture.until("workers q", "/0/status", "draining").await;
    signal(&worker, Signal::TERM);
    finish(worker).await.fails(130, &["will come again"]);
    fixture.wait_for_state("child", "Z").await;
    fixture.assert_no_attempt_is_used().await;
}

#[tokio::test]
async fn the_children_of_a_command_that_failed_are_gone_before_the_retry() {
    // `timeout` puts itself and its child in a process group of their own.
    let cases = [("", "kill -9 $$"), ("timeout 300", "exit 1")];
    let check = async |(wrapper, ending)| {
        let fixture = Fixture::start().await;
        fixture.ok("queue create q --set retry_min=1ms --set retry_max=1ms").await;
        fixture.push("a:1").await;
        fixture.write("child.sh", stubborn_script("child"));
        let script = format!(
            "if [ $KEYLANE_ATTEMPT = 1 ]; then
                 {wrapper} sh child.sh &
                 until [ -s child ]; do sleep 0.05; done
                 {alive} && echo started; {ending}
             fi
             if {alive}; then echo overlap; else echo alone; fi",
            alive = is_alive("child")
        );
        assert_eq!(finish(fixture.work("--until-empty", &script)).await.ok(), "started\nalone\n");
    };
    futures_util::future::join_all(cases.map(check)).await;
}

#[tokio::test]
async fn a_command_that_the_terminal_stops_fails_with_the_reason() {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set max_attempts=1").await;
    fixture.push("reads:1 prompts:1").await;
    // The kernel sends these to a background process that reads or configures its terminal.
    let script = "if [ $KEYLANE_KEY = reads ]; then kill -TTIN 0; else kill -TTOU 0; fi";
    assert_contains(&finish(fixture.work("--until-empty", script)).await.err, &["/dev/tty"]);
    for key in ["reads", "prompts"] {
        assert_contains(&fixture.ok(&format!("key show q {key}")).await, &["is held", "/dev/tty"]);
    }
}

async fn fixture_without_retries(keys: usize) -> Fixture {
    let fixture = Fixture::start().await;
    fixture.ok("queue create q --set max_attempts=1 --set on_exhausted=skip").await;
    let rows: String = (0..keys).map(|key| format!("{key}\n")).collect();
    fixture.pipe(format!("k\n{rows}"), "push q --key-field k").await.ok();
    fixture
}

#[tokio::test]
async fn a_reader_that_leaves_ends_the_worker_and_uses_no_attempt() {
    // The second script succeeds whatever becomes of its output.
    for end in ["cat; echo", "cat; true"] {
        let fixture = fixture_without_retries(50).await;
        let script =
            format!("if ! mkdir first 2>&-; then {}; {end}; else echo; fi", until_file("go"));
        let mut worker = fixture.work("--concurrency 4", &script);
        let mut head = BufReader::new(worker.stdout.take().unwrap()).lines();
        within("a line", head.next_line()).await.unwrap().unwrap();
        drop(head);
        fixture.write("go", "");
        let finished = finish(worker).await;
        assert_eq!((finished.status, &*finished.err), (Some(0), ""));
        assert_eq!(fixture.json("queue show q").await["pending"], 49);
        fixture.assert_no_attempt_is_used().await;
    }
}

#[tokio::test]
async fn a_full_disk_ends_the_worker_and_uses_no_attempt() {
    let fixture = fixture_without_retries(5).await;
    let full = File::options().write(true).open("/dev/full").unwrap();
    let finished = finish(fixture.command("work q -- cat").stdout(full).spawn().unwrap()).await;
    finished.fails(1, &["cannot write to standard output", "No space left"]);
    assert_eq!(fixture.json("queue show q").await["pending"], 5);
    fixture.assert_no_attempt_is_used().await;
}

/// systemd stops a service in this way, by signalling all of its processes.
#[tokio::test]
async fn a_signal_that_reaches_the_commands_too_uses_no_attempt() {
    for stop in [Signal::INT, Signal::TERM] {
        let fixture = fixture_without_retries(1).await;
        let worker = fixture.work("", "echo $$ > id; exec sleep 300");
        let command = Pid::from_raw(fixture.written("id").await.trim().parse().unwrap()).unwrap();
        signal(&worker, stop);
        fixture.until("workers q", "/0/status", "draining").await;
        kill_process_group(command, stop).unwrap();
        finish(worker).await.ok();
        fixture.assert_no_attempt_is_used().await;
    }
}

#[tokio::test]
async fn ctrl_c_lets_a_running_command_finish() {
    let fixture = fixture_without_retries(2).await;
    let mut command = fixture.command("work q -- sh -c");
    command.arg(format!("echo > started; {}; echo done", until_file("go")));
    let worker = command.process_group(0).spawn().unwrap();
    fixture.written("started").await;
    kill_process_group(Pid::from_raw(worker.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    fixture.until("workers q", "/0/status", "draining").await;
    fixture.write("go", "");
    assert_eq!(finish(worker).await.ok(), "done\n");
    fixture.assert_no_attempt_is_used().await;
}
