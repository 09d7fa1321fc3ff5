//! Every row of a file is delivered in order, even though a worker and the server are killed.

use std::{
    collections::{HashMap, HashSet},
    process::Stdio,
};

use rustix::process::Signal;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::unix::pipe,
};

use super::{Fixture, column, finish, signal};
use crate::support::within;

const ROWS: usize = 20_000;

/// One key has a tenth of the rows.
fn key_of(row: usize) -> String {
    if row.is_multiple_of(10) { "hot".into() } else { format!("k{}", row * 7919 % 401) }
}

/// Checks that each key's rows came in order with none missing. After a failure, a key may go back.
fn check(expected: &HashMap<String, Vec<usize>>, seen: &[(String, usize)]) -> Result<(), String> {
    let mut next: HashMap<&str, usize> = HashMap::new();
    for (key, row) in seen {
        let position =
            expected[key].binary_search(row).map_err(|_| format!("{row} is not {key}'s"))?;
        if position > next.insert(key, position + 1).unwrap_or(0) {
            return Err(format!("row {row} of {key} overtook another"));
        }
    }
    match expected.iter().find(|(key, rows)| next.get(key.as_str()) != Some(&rows.len())) {
        Some((key, _)) => Err(format!("{key} did not reach its last row")),
        None => Ok(()),
    }
}

#[tokio::test]
async fn every_row_comes_out_in_order_though_a_worker_and_the_server_are_killed() {
    let mut fixture = Fixture::start().await;
    let mut expected: HashMap<_, Vec<_>> = HashMap::new();
    let mut file = String::from("row,plane,carrier\n");
    for row in 0..ROWS {
        expected.entry(key_of(row)).or_default().push(row);
        file.push_str(&format!("{row},{},c{}\n", key_of(row), row % 7));
    }
    fixture.write("rows.csv", file);
    fixture.ok("push q rows.csv --key-field plane --type-field carrier").await;

    // A shared pipe puts the lines in one order. While nobody reads it, the workers block with
    // leases.
    let (reader, writer) = std::io::pipe().unwrap();
    let [victim, survivors @ ..] = ["a", "b", "c"].map(|name| {
        let out = Stdio::from(writer.try_clone().unwrap());
        fixture.command(&format!("work q --until-empty --name {name}")).stdout(out).spawn().unwrap()
    });
    drop(writer);
    fixture.until("queue show q", "/workers", 3).await;
    let mut lines = BufReader::new(pipe::Receiver::from_owned_fd(reader.into()).unwrap()).lines();
    let (mut seen, mut ids) = (Vec::new(), HashSet::new());
    while let Some(line) = within("a line", lines.next_line()).await.unwrap() {
        let event: Value = serde_json::from_str(&line).unwrap();
        let row: Value = serde_json::from_str(event["payload"].as_str().unwrap()).unwrap();
        let is_repeat = !ids.insert(event["id"].as_u64().unwrap());
        assert!(!is_repeat || event["redelivered"] == true, "{line}");
        seen.push((
            event["key"].as_str().unwrap().to_owned(),
            row["row"].as_str().unwrap().parse().unwrap(),
        ));
        if seen.len() == ROWS / 4 {
            assert!(!column(&fixture.json("assignments q").await, "worker").is_empty());
            signal(&victim, Signal::KILL);
        } else if seen.len() == ROWS / 2 {
            fixture.server.restart().await;
        }
    }
    for survivor in survivors {
        finish(survivor).await.ok();
    }
    assert_eq!(check(&expected, &seen), Ok(()));
    assert_eq!(fixture.json("queue show q").await["pending"], 0);

    let without = |row| seen.iter().filter(|seen| seen.1 != row).cloned().collect::<Vec<_>>();
    assert!(check(&expected, &without(10)).is_err(), "the check misses a gap");
    assert!(check(&expected, &without(ROWS - 1)).is_err(), "the check misses a lost tail");
}
