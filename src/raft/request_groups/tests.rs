use keylane_core::{balancer::StreamEnd, shard::SessionId};

use super::*;

fn request(number: u64) -> Request {
    Request::Leave(SessionId(number), StreamEnd::Closed)
}

async fn next_group(requests: &mut Requests) -> Vec<u64> {
    let first = requests.recv().await;
    let group = first.into_iter().chain(std::iter::from_fn(|| requests.next_in_group()));
    let number = |request| match request {
        Request::Leave(SessionId(number), _) => number,
        _ => unreachable!(),
    };
    group.map(number).collect()
}

#[tokio::test]
async fn lone_request_waits_for_no_other() {
    let (sender, mut requests) = channel();
    for number in 0..3 {
        sender.send(request(number)).await.unwrap();
        assert_eq!(next_group(&mut requests).await, [number]);
    }
}

/// Like a connection's task, each of these only starts the task that sends its request.
#[tokio::test]
async fn requests_of_tasks_that_are_ready_share_a_group() {
    let (sender, mut requests) = channel();
    sender.send(request(0)).await.unwrap();
    for (number, sender) in (1..10).zip(std::iter::repeat(sender)) {
        let send = async move { sender.send(request(number)).await.unwrap() };
        tokio::spawn(async { drop(tokio::spawn(send)) });
    }
    assert_eq!(next_group(&mut requests).await, Vec::from_iter(0..10));
}

#[tokio::test]
async fn groups_are_bounded_and_keep_the_order() {
    let ((sender, mut requests), count) = (channel(), 3 * QUEUED_REQUESTS as u64);
    tokio::spawn(async move {
        for number in 0..count {
            sender.send(request(number)).await.unwrap();
        }
    });
    let mut all = Vec::new();
    while let group @ [_, ..] = &next_group(&mut requests).await[..] {
        assert!(group.len() <= QUEUED_REQUESTS);
        all.extend_from_slice(group);
    }
    assert_eq!(all, Vec::from_iter(0..count));
}

#[tokio::test]
async fn senders_learn_that_the_shard_has_stopped() {
    let (sender, requests) = channel();
    drop(requests);
    sender.closed().await;
    assert!(sender.send(request(0)).await.is_err());
}
