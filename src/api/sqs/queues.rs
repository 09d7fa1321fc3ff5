//! The actions on whole queues, and the lists of queues.

use std::time::SystemTime;

use keylane_core::limits::PAGE_SIZE;

use super::{
    Code, Endpoint, Error, Reply, Result,
    checks::{self, NAME_CHARS},
    endpoint::parse_queue_name,
    protocol::{
        quote,
        request::{
            CreateQueue, GetQueueAttributes, GetQueueUrl, ListQueues, OnQueue, SetQueueAttributes,
        },
    },
    queue_attributes::{self as attributes, FIFO_ONLY},
    reply::QueuePage,
    tags,
};
use crate::{
    broker::sqs::{
        FIFO_SUFFIX, Kind, Settings, SqsQueue, initial_settings, is_dead_letter_source, setting,
    },
    proto as pb,
    wire::field,
};

/// The most URLs in one response.
const LIST_RESULTS: u32 = 1000;

impl Endpoint<'_> {
    pub(super) async fn create_queue(&self, request: CreateQueue) -> Result<Reply> {
        let CreateQueue { queue_name: name, attributes: given, tags } = request;
        let is_fifo = given.get("FifoQueue").map(|it| attributes::boolean("FifoQueue", it));
        check_new_name(&name, is_fifo.transpose()?.unwrap_or_default())?;
        let changes = attributes::to_settings(&name, &given)?;
        let mut settings = initial_settings(SystemTime::now());
        apply(&mut settings, changes.clone());
        attributes::check(&SqsQueue::new(&name, &settings))?;
        settings.extend(tags::to_settings(tags)?);

        match self.broker.admin(pb::CreateQueueRequest { queue: name.clone(), settings }).await {
            Err(error) if error.code() == tonic::Code::AlreadyExists => {
                self.check_same(&name, changes).await?;
            }
            created => drop(created?),
        }
        Ok(Reply::QueueUrl(self.url(&name)))
    }

    /// Creating a queue that exists is an error only if that would change an attribute.
    async fn check_same(&self, name: &str, changes: Settings) -> Result<()> {
        let mut settings = self.broker.describe_sqs_queue(name).await?.settings;
        let before = self.attributes(&SqsQueue::new(name, &settings));
        apply(&mut settings, changes);
        let after = self.attributes(&SqsQueue::new(name, &settings));
        let mut all = before.iter().chain(&after);
        match all.find(|attribute| before.contains(attribute) != after.contains(attribute)) {
            None => Ok(()),
            Some((attribute, _)) => Err(Code::QueueNameExists.because(format!(
                "queue {name:?} exists, with another value for {attribute}: change it with \
                 SetQueueAttributes"
            ))),
        }
    }

    pub(super) async fn get_queue_url(&self, request: GetQueueUrl) -> Result<Reply> {
        if request.queue_name.is_empty() {
            return Err(Error::missing("QueueName"));
        }
        let queue = self.broker.describe_sqs_queue(&parse_queue_name(&request.queue_name)?).await?;
        Ok(Reply::QueueUrl(self.url(&queue.name)))
    }

    pub(super) async fn get_queue_attributes(&self, request: GetQueueAttributes) -> Result<Reply> {
        let found = self.broker.describe_sqs_queue(&self.queue_at(&request.queue_url)?).await?;
        let (queue, names) = (SqsQueue::new(&found.name, &found.settings), request.attribute_names);
        for name in names.iter().filter(|name| *name != "All") {
            let is_for_fifo = FIFO_ONLY.contains(&name.as_str());
            if !(attributes::is_known(name) || (is_for_fifo && queue.kind == Kind::Fifo)) {
                return Err(attributes::unknown(name));
            }
        }
        let is_wanted = |name: &str| names.iter().any(|it| it == name || it == "All");
        let counts = attributes::counts(&found);
        // Counts that lack a shard could make a program conclude that the queue is empty.
        if found.unavailable_shards > 0 && counts.iter().any(|(name, _)| is_wanted(name)) {
            let message = "a shard of the queue cannot be reached: try again";
            return Err(Code::ServiceUnavailable.because(message));
        }
        let all = self.attributes(&queue).into_iter().chain(counts);
        Ok(Reply::Attributes(all.filter(|(name, _)| is_wanted(name)).collect()))
    }

    fn attributes(&self, queue: &SqsQueue) -> Vec<(&'static str, String)> {
        attributes::from_settings(queue, |name| self.arn(name))
    }

    pub(super) async fn set_queue_attributes(&self, request: SetQueueAttributes) -> Result<Reply> {
        let found = self.broker.describe_sqs_queue(&self.queue_at(&request.queue_url)?).await?;
        let pb::Queue { name, settings: mut changed, .. } = found;
        if request.attributes.is_empty() {
            return Err(Error::missing("Attributes"));
        }
        let mut settings = attributes::to_settings(&name, &request.attributes)?;
        apply(&mut changed, settings.clone());
        attributes::check(&SqsQueue::new(&name, &changed))?;
        let now = humantime::format_rfc3339_millis(SystemTime::now());
        settings.insert(setting::MODIFIED.into(), now.to_string());
        self.broker.admin(pb::UpdateQueueRequest { queue: name, settings }).await?;
        Ok(Reply::Done)
    }

    pub(super) async fn purge_queue(&self, request: OnQueue) -> Result<Reply> {
        self.broker
            .admin(pb::PurgeQueueRequest { queue: self.queue_at(&request.queue_url)? })
            .await?;
        Ok(Reply::Done)
    }

    pub(super) async fn delete_queue(&self, request: OnQueue) -> Result<Reply> {
        let queue = self.queue_at(&request.queue_url)?;
        self.broker.admin(pb::DeleteQueueRequest { queue }).await?;
        Ok(Reply::Done)
    }

    pub(super) async fn list_queues(&self, request: ListQueues) -> Result<Reply> {
        self.page_of_queues(&request, |_| Ok(true)).await.map(Reply::Queues)
    }

    pub(super) async fn list_source_queues(&self, request: ListQueues) -> Result<Reply> {
        let target = self.broker.describe_sqs_queue(&self.queue_at(&request.queue_url)?).await?;
        let is_source = |queue: &pb::Queue| Ok(is_dead_letter_source(queue, &target.name)?);
        self.page_of_queues(&request, is_source).await.map(Reply::SourceQueues)
    }

    /// A page's token is the name of the last queue on the page before it.
    async fn page_of_queues(
        &self,
        request: &ListQueues,
        is_wanted: impl Fn(&pb::Queue) -> Result<bool>,
    ) -> Result<QueuePage> {
        let asked = checks::number("MaxResults", request.max_results, 1..=LIST_RESULTS)?;
        let (size, prefix) = (asked.unwrap_or(LIST_RESULTS) as usize, &request.queue_name_prefix);
        if !request.next_token.is_empty() && field::queue(&request.next_token).is_err() {
            return Err(Error::invalid(
                "the NextToken is invalid: send the one from the last page",
            ));
        }
        let before_prefix = &prefix[..prefix.floor_char_boundary(prefix.len().saturating_sub(1))];
        let mut page_token = before_prefix.max(&request.next_token).to_owned();
        let mut names = Vec::new();
        loop {
            let list = pb::ListQueuesRequest { page_size: PAGE_SIZE as u32, page_token };
            let page = self.broker.read_here(list).await?;
            for queue in page.queues {
                if queue.name.starts_with(prefix) && is_wanted(&queue)? {
                    names.push(queue.name);
                }
            }
            page_token = page.next_page_token;
            let is_past_prefix = page_token > *prefix && !page_token.starts_with(prefix);
            if page_token.is_empty() || is_past_prefix || names.len() > size {
                break;
            }
        }
        let next_token = (asked.is_some() && names.len() > size).then(|| names[size - 1].clone());
        let urls = names.iter().take(size).map(|name| self.url(name)).collect();
        Ok(QueuePage { urls, next_token })
    }
}

fn check_new_name(name: &str, is_fifo: bool) -> Result<()> {
    let stem = name.strip_suffix(FIFO_SUFFIX);
    if name.is_empty() {
        Err(Error::missing("QueueName"))
    } else if name.len() > NAME_CHARS || !checks::is_name(stem.unwrap_or(name)) {
        Err(Error::invalid(format!(
            "{} cannot name a queue: use 1 to {NAME_CHARS} letters, digits, - and _",
            quote(name)
        )))
    } else if stem.is_some() != is_fifo {
        Err(Error::invalid(format!(
            "{name:?} cannot name this queue: end the name in .fifo if, and only if, the attribute \
             FifoQueue is true"
        )))
    } else {
        Ok(())
    }
}

/// Changes `settings` as the server would.
fn apply(settings: &mut Settings, changes: Settings) {
    settings.extend(changes);
    settings.retain(|_, value| value != setting::DEFAULT);
}
