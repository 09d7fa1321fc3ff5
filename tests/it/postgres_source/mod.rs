//! `keylane source postgres`, against a real PostgreSQL and as an ordinary role.

mod connecting;
mod failures;
mod fixture;
mod rows;
mod tables;
