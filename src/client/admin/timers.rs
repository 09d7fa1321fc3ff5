//! The methods of [`Admin`] for timers and schedules.

use keylane_core::limits::KEY_BYTES;

use super::{Admin, Pages};
use crate::{
    Error,
    client::event::{check_size, check_timer_name},
    proto::*,
};

type Result<T> = std::result::Result<T, Error>;

impl Admin {
    /// Lists the timers that have not fired, sorted by shard and then by due time. With `key`, it
    /// lists only that key's timers, in no particular order.
    pub fn timers(&self, queue: &str, key: Option<&str>) -> Pages<StoredTimer> {
        let key = key.map(Into::into);
        self.list(ListTimersRequest { queue: queue.into(), key, ..<_>::default() })
    }

    /// Cancels a named timer. Returns false if the key has no such timer, or if its event has been
    /// sent to a worker. To cancel a timer that you have just sent, use
    /// [`Producer::cancel_timer`](crate::Producer::cancel_timer).
    pub async fn cancel_timer(&self, queue: &str, key: &str, name: &str) -> Result<bool> {
        check_size("key", key.len(), KEY_BYTES)?;
        check_timer_name(name)?;
        // This probe needs only the key's shard to be up.
        let probe = GetKeyRequest { queue: queue.into(), key: key.into() };
        let request =
            CancelTimerRequest { queue: queue.into(), key: key.into(), name: name.into() };
        Ok(self.call_once_after(probe, request).await?.cancelled)
    }

    /// Adds a schedule, and returns it with its `next_time`. Fails if the queue has a different
    /// schedule of that name. Adding the same one again is harmless.
    ///
    /// ```no_run
    /// # async fn example(admin: keylane::Admin) -> Result<(), keylane::Error> {
    /// let schedule = keylane::admin::Schedule {
    ///     name: "daily-report".into(),
    ///     cron: "0 9 * * *".into(),
    ///     time_zone: "Europe/Berlin".into(),
    ///     key: "reports".into(),
    ///     payload: "daily".into(),
    ///     ..Default::default()
    /// };
    /// admin.create_schedule("jobs", schedule).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn create_schedule(&self, queue: &str, schedule: Schedule) -> Result<Schedule> {
        let request = CreateScheduleRequest { queue: queue.into(), schedule: Some(schedule) };
        Ok(self.call(request).await?.schedule.unwrap_or_default())
    }

    /// Lists a queue's schedules, sorted by shard and then by name.
    pub fn schedules(&self, queue: &str) -> Pages<Schedule> {
        self.list(ListSchedulesRequest { queue: queue.into(), ..<_>::default() })
    }

    /// Returns the schedule with this name, if the queue has one.
    pub async fn schedule(&self, queue: &str, name: &str) -> Result<Option<Schedule>> {
        let request =
            ListSchedulesRequest { queue: queue.into(), name: name.into(), ..<_>::default() };
        // An empty name lists every schedule.
        Ok(self.list(request).first(1).await?.pop().filter(|schedule| schedule.name == name))
    }

    /// Deletes a schedule, and returns false if there was none. The events that it has pushed are
    /// still delivered.
    pub async fn delete_schedule(&self, queue: &str, name: &str) -> Result<bool> {
        let request = DeleteScheduleRequest { queue: queue.into(), name: name.into() };
        Ok(self.call_once(request).await?.deleted)
    }
}
