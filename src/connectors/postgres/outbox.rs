//! The statements that the holder of the lock runs on the outbox and on its progress table.

use std::{collections::HashMap, pin::pin};

use futures_util::{TryStreamExt, future::try_join};
use keylane_core::limits::{KEY_BYTES, POSTGRES_BATCH_BYTES};
use tokio_postgres::{Statement, types::ToSql};

use super::{
    Error,
    batch::Batch,
    cursor::Writers,
    database::{Database, timed},
    random_id,
    row::{LANE, Lane, Raw, Row, RowVersion},
    table::{SIGNATURE, Table},
};

/// Pairs the row versions in `$1` and `$2` with the rows of the table `t`.
const VERSIONS: &str = "unnest($1::int8[], $2::int4[]) AS v (id, version)
    WHERE t.id = v.id AND t.xmin = v.version";

const WRITERS: &str = "
    SELECT virtualtransaction, pid IS NULL FROM pg_locks
    WHERE relation = to_regclass($1::text) AND mode = 'RowExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

pub(super) struct Outbox {
    pub database: Database,
    /// The start of the names of this table's sources.
    pub prefix: String,
    /// The last batch of the previous session.
    pub last_batch: Option<Batch>,
    table: Table,
    /// This session's mark in the progress table. Only the latest session can record or delete.
    holder: Vec<u8>,
    read: Statement,
    signature: Statement,
    record: Statement,
    delete: Statement,
}

impl Outbox {
    /// The caller holds the table's lock.
    pub async fn take_over(database: Database, table: Table) -> Result<Self, Error> {
        let (client, name, progress) = (&database.client, &table.name, table.name.progress());
        timed(client.batch_execute(&format!("LISTEN {}", name.channel()))).await?;
        let holder = random_id().to_vec();
        let sql = format!(
            "INSERT INTO {progress} (id, source, holder) VALUES (1, $1, $2)
            ON CONFLICT (id) DO UPDATE SET holder = $2 RETURNING source, batch"
        );
        let found = timed(client.query_one(&sql, &[&new_prefix(), &holder])).await?;
        let rest = format!("WHERE id >= $1::int8 AND {} ORDER BY id LIMIT $3", not_blocked());
        let record = format!("UPDATE {progress} SET batch = $1 WHERE id = 1 AND holder = $2");
        // A crash may undo the delete, because the batch's record stays until the next is durable.
        let delete = format!(
            "DELETE FROM {name} AS t USING {VERSIONS}
            AND EXISTS (SELECT FROM {progress} WHERE id = 1 AND holder = $3)
            AND (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL"
        );
        Ok(Self {
            prefix: found.try_get(0)?,
            last_batch: found.try_get::<_, Option<_>>(1)?.map(Batch::decode).transpose()?,
            read: timed(client.prepare(&Row::select(&table, &rest))).await?,
            signature: timed(client.prepare(SIGNATURE)).await?,
            record: timed(client.prepare(&record)).await?,
            delete: timed(client.prepare(&delete)).await?,
            database,
            table,
            holder,
        })
    }

    /// Reads up to `limit` rows from the id `start` on, or fewer if they are large. Also returns
    /// whether there may be more.
    pub async fn read(
        &self,
        start: i64,
        blocked: &[Lane],
        limit: usize,
    ) -> Result<(Vec<Row>, bool), Error> {
        let (client, name) = (&self.database.client, self.table.name.to_string());
        let read = async {
            let parameters: [&(dyn ToSql + Sync); 3] = [&start, &blocked, &(limit as i64)];
            let mut stream = pin!(client.query_raw(&self.read, parameters).await?);
            let (mut rows, mut bytes) = (Vec::new(), 0);
            while let Some(row) = stream.try_next().await? {
                let row = Row::read(&row)?;
                bytes += row.bytes();
                rows.push(row);
                if bytes >= POSTGRES_BATCH_BYTES || rows.len() == limit {
                    return Ok((rows, true));
                }
            }
            Ok((rows, false))
        };
        // Both are sent at once, and the signature is taken after the read.
        let (read, signature) =
            timed(try_join(read, client.query_one(&self.signature, &[&name]))).await?;
        if signature.try_get::<_, &str>(0)? != self.table.signature {
            return Err(Error::Changed);
        }
        Ok(read)
    }

    /// Commits the record of a batch, in place of the previous one.
    pub async fn record(&self, batch: &Batch) -> Result<(), Error> {
        match timed(self.database.client.execute(&self.record, &[&batch.encode(), &self.holder]))
            .await?
        {
            0 => Err(Error::Database("another source has taken over the table".into())),
            _ => Ok(()),
        }
    }

    pub async fn delete(&self, rows: &[RowVersion]) -> Result<(), Error> {
        let (ids, versions) = columns(rows);
        let deleted =
            timed(self.database.client.execute(&self.delete, &[&ids, &versions, &self.holder]))
                .await?;
        // An operator may have removed some. But a row that stays would be pushed again and again.
        if deleted < rows.len() as u64 && !self.keys(rows).await?.is_empty() {
            let name = &self.table.name;
            return Err(Error::Database(format!(
                "pushed rows stay in {name}: remove any trigger or rule that prevents a delete"
            )));
        }
        Ok(())
    }

    /// The keys of those rows that are still in the table, unchanged. An overlong key is left empty.
    pub async fn keys(&self, rows: &[RowVersion]) -> Result<HashMap<RowVersion, Vec<u8>>, Error> {
        if rows.is_empty() {
            return Ok(HashMap::new());
        }
        let key = if self.table.type_of("key") == Some("bytea") { "key" } else { "key::text" };
        let (name, limit) = (&self.table.name, KEY_BYTES);
        let sql = format!(
            "SELECT t.id::int8, t.xmin, CASE WHEN octet_length({key}) <= {limit} THEN {key} ELSE '' END
            FROM {name} AS t, {VERSIONS}"
        );
        let (ids, versions) = columns(rows);
        let found = timed(self.database.client.query(&sql, &[&ids, &versions])).await?;
        let entry = |row| Ok((RowVersion::read(row)?, row.try_get::<_, Raw<'_>>(2)?.0.to_vec()));
        found.iter().map(entry).collect()
    }

    /// The highest id from `start` on, and the transactions that were writing after it was seen.
    pub async fn writers(&self, start: i64) -> Result<(Option<i64>, Writers), Error> {
        let (client, name) = (&self.database.client, self.table.name.to_string());
        let sql = format!("SELECT max(id)::int8 FROM {name} WHERE id >= $1::int8");
        let highest = timed(client.query_one(&sql, &[&start])).await?.try_get(0)?;
        let mut writers = Writers::default();
        for lock in timed(client.query(WRITERS, &[&name])).await? {
            writers.running.push(lock.try_get(0)?);
            writers.any_prepared |= lock.try_get::<_, bool>(1)?;
        }
        Ok((highest, writers))
    }

    /// Whether a row below this id could be copied.
    pub async fn has_row_below(&self, id: i64, blocked: &[Lane]) -> Result<bool, Error> {
        let (name, condition) = (&self.table.name, not_blocked());
        let sql =
            format!("SELECT FROM {name} WHERE id < $1::int8 AND {condition} ORDER BY id LIMIT 1");
        Ok(timed(self.database.client.query_opt(&sql, &[&id, &blocked])).await?.is_some())
    }

    /// Gives the table's sources new names. No batch may be in doubt.
    pub async fn rename_sources(&self) -> Result<(), Error> {
        let progress = self.table.name.progress();
        let sql = format!("UPDATE {progress} SET source = $1, batch = NULL WHERE holder = $2");
        timed(self.database.client.execute(&sql, &[&new_prefix(), &self.holder])).await.map(drop)
    }
}

/// Excludes the lanes in `$2`. PostgreSQL puts the subquery's result in a hash table.
fn not_blocked() -> String {
    format!("{LANE} NOT IN (SELECT unnest($2::int8[]))")
}

fn new_prefix() -> String {
    format!("postgres/{:016x}/", u128::from_le_bytes(random_id()) as u64)
}

fn columns(rows: &[RowVersion]) -> (Vec<i64>, Vec<i32>) {
    rows.iter().map(|row| (row.id, row.xmin)).unzip()
}
