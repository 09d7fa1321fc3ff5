//! Runs openraft's conformance suite against the log and the state machine.

use keylane_storage::{Directory, Options, Storage};
use openraft::{
    StorageError,
    testing::log::{StoreBuilder, Suite},
};
use tempfile::TempDir;

use super::Log;
use crate::raft::{error::FatalError, state_machine::StateMachine, types::Types};

struct OnDisk;

impl StoreBuilder<Types, Log, StateMachine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, Log, StateMachine), StorageError<Types>> {
        let directory = TempDir::new().unwrap();
        let disk = Directory::open(directory.path()).unwrap().shard(0).unwrap();
        // With no tail in memory, what has been synced is read from the files.
        let storage = Storage::open(disk, Options { tail_bytes: 0, ..Options::default() }).unwrap();
        let log = Log::open(storage.clone(), FatalError::default()).unwrap();
        let machine = StateMachine::open(
            storage,
            Default::default(),
            FatalError::default(),
            Default::default(),
        )
        .unwrap();
        Ok((directory, log, machine))
    }
}

#[tokio::test]
async fn log_passes_the_suite_of_openraft() {
    Suite::test_all(OnDisk).await.unwrap();
}
