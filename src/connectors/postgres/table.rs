//! The outbox table's name and definition: finding it, locking it, creating it and checking it.

use std::{collections::BTreeMap, fmt};

use keylane_core::limits::POSTGRES_TABLE_NAME_BYTES;
use tracing::warn;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Error,
    database::{Database, timed},
};

/// Text that changes whenever the table `$1` gets other columns, is truncated or is made again.
pub(super) const SIGNATURE: &str = "
    SELECT concat(pg_relation_filenode(to_regclass($1::text)), array_agg((attname, atttypid) ORDER BY attnum))
    FROM pg_attribute WHERE attrelid = to_regclass($1::text) AND attnum > 0";

const COLUMNS: &str = "
    SELECT attname::text, atttypid::regtype::text FROM pg_attribute
    WHERE attrelid = to_regclass($1::text) AND attnum > 0 AND NOT attisdropped";

/// No row if the table is missing.
const PROPERTIES: &str = "
    SELECT relkind = 'r' AS is_plain,
        has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'DELETE') AS is_granted,
        EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary
            AND indnkeyatts = 1 AND indkey[0] = attnum) AS has_primary_key,
        EXISTS (SELECT FROM pg_sequence WHERE (seqcache > 1 OR seqincrement < 0)
            AND seqrelid = pg_get_serial_sequence($1::text, attname)::regclass) AS is_unordered,
        EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = 'keylane_notify') AS notifies
    FROM pg_class c LEFT JOIN pg_attribute ON attrelid = c.oid AND attname = 'id'
    WHERE c.oid = to_regclass($1::text)";

/// It is displayed quoted, ready to be put in a statement.
#[derive(Clone)]
pub(super) struct TableName {
    schema: Option<String>,
    name: String,
}

/// A table that is fit to be an outbox.
pub(super) struct Table {
    pub name: TableName,
    /// The type of each column.
    pub columns: BTreeMap<String, String>,
    pub signature: String,
}

impl TableName {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (schema, name) = text.split_once('.').map_or((None, text), |it| (Some(it.0), it.1));
        if schema == Some("") || !(1..=POSTGRES_TABLE_NAME_BYTES).contains(&name.len()) {
            return Err(Error::Setting(format!(
                "--table must be NAME or SCHEMA.NAME, with a name of 1 to {POSTGRES_TABLE_NAME_BYTES} bytes"
            )));
        }
        Ok(Self { schema: schema.map(Into::into), name: name.into() })
    }

    /// Adds the schema in which the search path finds the table, or would create it.
    pub async fn resolve(&self, database: &Database) -> Result<Self, Error> {
        let sql = "SELECT coalesce((SELECT nspname::text FROM pg_class c JOIN pg_namespace n
            ON n.oid = relnamespace WHERE c.oid = to_regclass($1::text)), $2, current_schema()::text)";
        let row = timed(database.client.query_one(sql, &[&self.to_string(), &self.schema])).await?;
        Ok(Self { schema: row.try_get(0)?, name: self.name.clone() })
    }

    /// The lock goes by the name, so it also covers a table that is missing or is made again.
    pub async fn try_lock(&self, database: &Database) -> Result<bool, Error> {
        let key = xxh3_64(format!("keylane {self}").as_bytes()).cast_signed();
        let sql = "SELECT pg_try_advisory_lock($1)";
        Ok(timed(database.client.query_one(sql, &[&key])).await?.try_get(0)?)
    }

    /// The table in which the source records its latest batch.
    pub fn progress(&self) -> Self {
        self.with_suffix("_progress")
    }

    /// The channel that the trigger notifies, quoted.
    pub fn channel(&self) -> String {
        quote(&self.name)
    }

    fn with_suffix(&self, suffix: &str) -> Self {
        Self { schema: self.schema.clone(), name: format!("{}{suffix}", self.name) }
    }

    /// Checks the table, and creates what is missing. The caller holds the lock.
    pub async fn open(self, database: &Database, create: bool) -> Result<Table, Error> {
        let (client, name) = (&database.client, self.to_string());
        if !self.exists(database).await? {
            if !create {
                return Err(Error::Missing(format!(
                    "there is no table {self}: add --create-table, or name another with --table"
                )));
            }
            timed(client.batch_execute(&(self.create_table() + &self.create_trigger()))).await?;
        }
        // Read this first, so that a change during the checks shows in the first round.
        let signature = timed(client.query_one(SIGNATURE, &[&name])).await?.try_get(0)?;
        let columns = timed(client.query(COLUMNS, &[&name])).await?;
        let columns = columns.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
        let table =
            Table { columns: columns.collect::<Result<_, Error>>()?, name: self, signature };
        let properties = timed(client.query_one(PROPERTIES, &[&name])).await?;
        table.check(&properties)?;
        match (properties.try_get("notifies")?, create) {
            (true, _) => {}
            (false, true) => timed(client.batch_execute(&table.name.create_trigger())).await?,
            (false, false) => warn!(
                "{name} has no trigger keylane_notify, so rows wait for --poll-interval: add --create-table"
            ),
        }
        let progress = table.name.progress();
        if !progress.exists(database).await? {
            let sql = format!(
                "CREATE TABLE {progress} (id integer PRIMARY KEY, source text NOT NULL, \
                 holder bytea NOT NULL, batch bytea)"
            );
            timed(client.batch_execute(&sql)).await.map_err(|error| match error {
                Error::Denied(_) => Error::Denied(format!(
                    "the role may not create {progress}: run `{sql}` as another, and grant SELECT, \
                     INSERT and UPDATE on it"
                )),
                other => other,
            })?;
        }
        Ok(table)
    }

    async fn exists(&self, database: &Database) -> Result<bool, Error> {
        let sql = "SELECT to_regclass($1::text) IS NOT NULL";
        Ok(timed(database.client.query_one(sql, &[&self.to_string()])).await?.try_get(0)?)
    }

    fn create_table(&self) -> String {
        format!(
            "CREATE TABLE {self} (
                id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
                key text NOT NULL,
                payload text,
                type text,
                headers jsonb,
                delay interval
            ) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);"
        )
    }

    /// PostgreSQL cannot prepare a transaction that has notified. So where the server allows
    /// two-phase commit, the trigger does nothing and rows are found by polling.
    fn create_trigger(&self) -> String {
        let function = self.with_suffix("_notify");
        format!(
            "CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql
                AS $$ BEGIN PERFORM pg_notify(TG_TABLE_NAME, ''); RETURN NULL; END $$;
            CREATE TRIGGER keylane_notify AFTER INSERT ON {self}
                FOR EACH STATEMENT WHEN (current_setting('max_prepared_transactions') = '0')
                EXECUTE FUNCTION {function}();"
        )
    }
}

impl Table {
    pub fn type_of(&self, column: &str) -> Option<&str> {
        self.columns.get(column).map(String::as_str)
    }

    fn check(&self, properties: &tokio_postgres::Row) -> Result<(), Error> {
        let name = &self.name;
        let problem = if !properties.try_get("is_plain")? {
            "is a view or is partitioned: use a plain table"
        } else if !properties.try_get("has_primary_key")?
            || !matches!(self.type_of("id"), Some("bigint" | "integer"))
        {
            "needs the column `id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY`"
        } else if properties.try_get("is_unordered")? {
            "gives out ids out of order: set its sequence to CACHE 1 and a positive INCREMENT"
        } else if self.type_of("key").is_none() || self.type_of("payload").is_none() {
            "needs the columns `key` and `payload`"
        } else if self.type_of("delay").is_some_and(|it| it != "interval") {
            "has a column `delay` of another type than interval: change its type or its name"
        } else if !properties.try_get("is_granted")? {
            let message = format!("the role may not empty {name}: grant it SELECT and DELETE");
            return Err(Error::Denied(message));
        } else {
            return Ok(());
        };
        Err(Error::Setting(format!("the table {name} {problem}")))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.schema.iter().try_for_each(|schema| write!(f, "{}.", quote(schema)))?;
        f.write_str(&quote(&self.name))
    }
}

fn quote(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}
