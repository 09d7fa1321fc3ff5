//! Which node the SDK sends each shard's stream to. The nodes are scripted fakes.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use keylane::proto::{
    self as pb,
    cluster_service_server::{ClusterService, ClusterServiceServer},
    producer_service_server::{ProducerService, ProducerServiceServer},
    worker_service_server::WorkerServiceServer,
};
use keylane_core::limits::{CONNECTION_WINDOW, MIB, STREAM_CREDIT, STREAM_WINDOW};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Status, Streaming, transport::server::TcpIncoming};

use super::{
    scripted::{Answer, ScriptedService, ScriptedStream},
    shards::{shard_of, vectors},
    *,
};

#[derive(Default)]
struct ClusterState {
    leaders: Vec<String>,
    /// Shards whose streams are not read past their first batch.
    stalled: BTreeSet<u32>,
    /// Nodes that end every stream, as a node does after losing its leadership.
    deposed: BTreeSet<usize>,
    pushes: Vec<Push>,
}

struct Push {
    node: usize,
    connection: SocketAddr,
    request: pb::PushStreamRequest,
}

#[derive(Clone)]
struct Node(usize, Arc<Mutex<ClusterState>>);

#[tonic::async_trait]
impl ProducerService for Node {
    type PushStreamStream = UnboundedReceiverStream<Result<pb::PushStreamResponse, Status>>;

    async fn push_stream(
        &self,
        request: Request<Streaming<pb::PushStreamRequest>>,
    ) -> Answer<Self::PushStreamStream> {
        let (Self(node, state), connection) = (self.clone(), request.remote_addr().unwrap());
        let (mut requests, (answers, stream)) = (request.into_inner(), mpsc::unbounded_channel());
        let _ = answers
            .send(Ok(pb::PushStreamResponse { credit: STREAM_CREDIT, ..Default::default() }));
        tokio::spawn(async move {
            while let Ok(Some(request)) = requests.message().await {
                let sequence = request.batch.as_ref().unwrap().sequence;
                let mut answer = pb::PushStreamResponse { sequence, ..Default::default() };
                let stalls = {
                    let mut state = state.lock().unwrap();
                    if state.deposed.contains(&node) {
                        return drop(
                            answers.send(Err(Status::unavailable("no longer the leader"))),
                        );
                    }
                    if request.shard.is_none() && state.leaders.len() > 1 {
                        let result = Some(pb::PushResult::default());
                        answer.exceptions.push(pb::PushException { position: 0, result });
                    }
                    let stalls = request.shard.is_some_and(|it| state.stalled.contains(&it.index));
                    state.pushes.push(Push { node, connection, request });
                    stalls
                };
                if stalls {
                    return answers.closed().await;
                }
                let _ = answers.send(Ok(answer));
            }
        });
        Ok(UnboundedReceiverStream::new(stream).into())
    }

    async fn cancel_timer(
        &self,
        _: Request<pb::CancelTimerRequest>,
    ) -> Answer<pb::CancelTimerResponse> {
        unreachable!()
    }

    async fn push(&self, _: Request<pb::PushRequest>) -> Answer<pb::PushResponse> {
        unreachable!()
    }
}

#[tonic::async_trait]
impl ClusterService for Node {
    async fn locate_queue(
        &self,
        _: Request<pb::LocateQueueRequest>,
    ) -> Answer<pb::LocateQueueResponse> {
        Ok(pb::LocateQueueResponse { leaders: self.1.lock().unwrap().leaders.clone() }.into())
    }

    async fn get_cluster(
        &self,
        _: Request<pb::GetClusterRequest>,
    ) -> Answer<pb::GetClusterResponse> {
        unreachable!()
    }
    async fn add_member(&self, _: Request<pb::AddMemberRequest>) -> Answer<pb::AddMemberResponse> {
        unreachable!()
    }
    async fn remove_member(
        &self,
        _: Request<pb::RemoveMemberRequest>,
    ) -> Answer<pb::RemoveMemberResponse> {
        unreachable!()
    }
    async fn transfer_leadership(
        &self,
        _: Request<pb::TransferLeadershipRequest>,
    ) -> Answer<pb::TransferLeadershipResponse> {
        unreachable!()
    }
    async fn list_shards(
        &self,
        _: Request<pb::ListShardsRequest>,
    ) -> Answer<pb::ListShardsResponse> {
        unreachable!()
    }
    async fn rebalance(&self, _: Request<pb::RebalanceRequest>) -> Answer<pb::RebalanceResponse> {
        unreachable!()
    }
}

struct Nodes {
    client: Client,
    addresses: Vec<String>,
    state: Arc<Mutex<ClusterState>>,
    /// The worker streams that each node receives.
    workers: Vec<mpsc::UnboundedReceiver<ScriptedStream>>,
}

impl Nodes {
    /// `leaders` has the node that leads each shard.
    fn start(count: usize, leaders: &[usize]) -> Self {
        let (state, mut addresses, mut workers) = (Arc::default(), Vec::new(), Vec::new());
        for index in 0..count {
            let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
            addresses.push(incoming.local_addr().unwrap().to_string());
            let (node, (streams, scripts)) =
                (Node(index, Arc::clone(&state)), mpsc::unbounded_channel());
            workers.push(scripts);
            let server = tonic::transport::Server::builder()
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .add_service(ClusterServiceServer::new(node.clone()))
                .add_service(ProducerServiceServer::new(node))
                .add_service(WorkerServiceServer::new(ScriptedService(streams)));
            tokio::spawn(server.serve_with_incoming(incoming.with_nodelay(Some(true))));
        }
        let client = Client::builder(addresses.join(",")).connect_lazy().unwrap();
        let nodes = Self { client, addresses, state, workers };
        nodes.lead(leaders);
        nodes
    }

    fn lead(&self, leaders: &[usize]) {
        let leaders = leaders.iter().map(|node| self.addresses[*node].clone());
        self.state.lock().unwrap().leaders = leaders.collect();
    }

    fn take_pushes(&self) -> Vec<Push> {
        std::mem::take(&mut self.state.lock().unwrap().pushes)
    }

    /// Sends an event to every shard, and returns which node received each.
    async fn routes(&self, producer: &keylane::Producer) -> BTreeSet<(Option<u32>, usize)> {
        let events = (0..100).map(|n| Event::new(n.to_string(), ""));
        let results = within("the results", producer.send_batch(events).await.unwrap()).await;
        assert!(results.iter().all(Result::is_ok));
        self.take_pushes().iter().map(|it| (it.request.shard.map(|it| it.index), it.node)).collect()
    }
}

fn routes(leaders: &[usize]) -> BTreeSet<(Option<u32>, usize)> {
    (0..).map(Some).zip(leaders.iter().copied()).collect()
}

#[tokio::test]
async fn producer_sorts_the_shared_vectors() {
    for count in [2, 3, 8, 16, 61, 64] {
        let nodes = Nodes::start(1, &vec![0; count]);
        let producer = nodes.client.producer(QUEUE).build();
        for case in vectors() {
            let field = |name: &str| case[name].as_str().unwrap_or("");
            let mut event = Event::new(field("key"), "").dedup_id(field("dedup_id"));
            if let Some(offset) = case["offset"].as_u64() {
                event = event.position(field("source"), offset);
            }
            within("the push", producer.send(event).await.unwrap()).await.unwrap();
            let pb::ShardChoice { index, count: said } =
                nodes.take_pushes()[0].request.shard.unwrap();
            let expected = case["shards"][count.to_string()].as_u64().unwrap_or(index.into());
            assert_eq!((u64::from(index), said as usize), (expected, count), "{case}");
        }
    }
}

#[tokio::test]
async fn each_shards_events_go_to_its_leader_and_follow_it() {
    let nodes = Nodes::start(3, &[2, 1, 0, 1]);
    let producer = nodes.client.producer(QUEUE).build();
    assert_eq!(nodes.routes(&producer).await, routes(&[2, 1, 0, 1]));
    nodes.lead(&[2, 0, 0, 2]);
    nodes.state.lock().unwrap().deposed.insert(1);
    assert_eq!(nodes.routes(&producer).await, routes(&[2, 0, 0, 2]));
}

#[tokio::test]
async fn stream_that_was_opened_during_an_election_moves_to_the_winner() {
    let nodes = Nodes::start(2, &[]);
    nodes.state.lock().unwrap().leaders = vec![String::new(); 2];
    let producer = nodes.client.producer(QUEUE).build();
    assert_eq!(nodes.routes(&producer).await, routes(&[0, 0]));
    nodes.lead(&[1, 0]);
    let moved = async || (nodes.routes(&producer).await == routes(&[1, 0])).then_some(());
    eventually("the move", moved).await;
}

#[tokio::test]
async fn producer_that_began_before_its_queue_sorts_once_the_server_splits() {
    let nodes = Nodes::start(1, &[0]);
    let producer = nodes.client.producer(QUEUE).build();
    assert_eq!(nodes.routes(&producer).await, [(None, 0)].into());
    nodes.lead(&[0; 3]);
    let sorts = async || (nodes.routes(&producer).await == routes(&[0; 3])).then_some(());
    eventually("sorted batches", sorts).await;
}

#[tokio::test]
async fn stalled_shards_hold_up_no_other_though_they_share_connections() {
    let nodes = Nodes::start(1, &[0; 8]);
    let producer = nodes.client.producer(QUEUE).buffer_bytes(128 * MIB).build();
    let keys: BTreeMap<_, _> =
        (0..100).map(|n| (shard_of(&n.to_string(), 8), n.to_string())).collect();
    for key in keys.values() {
        within("the push", producer.send(Event::new(key, "")).await.unwrap()).await.unwrap();
    }
    let connections = BTreeSet::from_iter(nodes.take_pushes().iter().map(|it| it.connection));
    assert!((2..=3).contains(&connections.len()), "{connections:?}");

    // Each stalled stream is sent more than its window.
    nodes.state.lock().unwrap().stalled = (1..8).collect();
    let large = |shard| Event::new(&keys[&shard], vec![0; MIB]);
    producer.send_batch((1..8).flat_map(|shard| [shard; 6]).map(large)).await.unwrap();
    for _ in 0..20 {
        within("the live shard's event", producer.send(large(0)).await.unwrap()).await.unwrap();
    }
}

#[tokio::test]
async fn workers_spread_over_the_leaders() {
    let mut nodes = Nodes::start(3, &[1, 2, 1, 2]);
    let _workers: Vec<_> = (0..40).map(|_| Calls::of(nodes.client.worker(QUEUE))).collect();
    let connected =
        async || (nodes.workers.iter().map(|it| it.len()).sum::<usize>() == 40).then_some(());
    eventually("every worker", connected).await;
    let has_some: Vec<_> = nodes.workers.iter_mut().map(|it| it.try_recv().is_ok()).collect();
    assert_eq!(has_some, [false, true, true]);
}
