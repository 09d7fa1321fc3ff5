//! The methods of [`Admin`] for tenants.

use super::{Admin, Pages, queues::to_map};
use crate::{Error, proto::*};

type Result<T> = std::result::Result<T, Error>;

impl Admin {
    /// Returns a tenant's backlog and settings. A tenant is the `name` of the keys that start with
    /// `{name}`, and any other key is a tenant of its own. An unknown tenant has no events, and the
    /// queue's defaults.
    pub async fn tenant(&self, queue: &str, tenant: &str) -> Result<Tenant> {
        let request = GetTenantRequest { queue: queue.into(), tenant: tenant.into() };
        Ok(self.call(request).await?.tenant.unwrap_or_default())
    }

    /// Lists the tenants that have unfinished events or settings of their own, or were sent events
    /// just now, in no particular order.
    pub fn tenants(&self, queue: &str) -> Pages<Tenant> {
        self.list(ListTenantsRequest { queue: queue.into(), ..<_>::default() })
    }

    /// Returns the `count` tenants with the most events, the oldest events or the highest rate of
    /// deliveries. The limit is 1,000.
    ///
    /// ```no_run
    /// # async fn example(admin: keylane::Admin) -> Result<(), keylane::Error> {
    /// use keylane::admin::TenantOrder;
    ///
    /// for tenant in admin.top_tenants("orders", TenantOrder::Backlog, 10).await? {
    ///     println!("{}: {} events", tenant.name, tenant.pending);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn top_tenants(
        &self,
        queue: &str,
        order: TenantOrder,
        count: u32,
    ) -> Result<Vec<Tenant>> {
        let (queue, order) = (queue.into(), order.into());
        let request = ListTenantsRequest { queue, order, page_size: count, ..<_>::default() };
        Ok(self.call(request).await?.tenants)
    }

    /// Sets a tenant's `weight`, `rate`, `concurrency` or `max_pending`. The value `"default"`
    /// returns a setting to the queue's default.
    ///
    /// ```no_run
    /// # async fn example(admin: keylane::Admin) -> Result<(), keylane::Error> {
    /// admin.update_tenant("orders", "acme", &[("weight", "3"), ("rate", "100")]).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn update_tenant(
        &self,
        queue: &str,
        tenant: &str,
        settings: &[(&str, &str)],
    ) -> Result<Tenant> {
        let (queue, tenant, settings) = (queue.into(), tenant.into(), to_map(settings));
        let updated = self.call(UpdateTenantRequest { queue, tenant, settings }).await?;
        Ok(updated.tenant.unwrap_or_default())
    }

    /// Stops a tenant's deliveries. Its pushes and acks are still accepted.
    pub async fn pause_tenant(&self, queue: &str, tenant: &str) -> Result<()> {
        self.call(PauseTenantRequest { queue: queue.into(), tenant: tenant.into() }).await.map(drop)
    }

    /// Resumes a tenant's deliveries after a pause or a throttle.
    pub async fn resume_tenant(&self, queue: &str, tenant: &str) -> Result<()> {
        let request = ResumeTenantRequest { queue: queue.into(), tenant: tenant.into() };
        self.call(request).await.map(drop)
    }
}
