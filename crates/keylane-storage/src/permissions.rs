//! Keeps stored data private to the user that runs Keylane: folders have mode 0700, and files 0600.
//!
//! Only files that this user owns are changed. A mounted volume may belong to another user, and then the folders
//! created inside it protect the data.

use std::fs::{self, DirBuilder, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// The permissions of the group and of everyone else.
const SHARED: u32 = 0o077;
const EVERYONE: u32 = 0o007;

/// Options that create a file with mode 0600.
pub fn file_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(0o600);
    options
}

/// Makes a private folder, unless it exists. Missing parents get the usual permissions.
pub fn create_folder(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The permissions that would make a file or folder private. Returns `None` if it already is, or if another user
/// owns it.
pub fn private_permissions(metadata: &Metadata) -> Option<Permissions> {
    let is_ours = metadata.uid() == rustix::process::geteuid().as_raw();
    (is_ours && metadata.mode() & SHARED != 0)
        .then(|| Permissions::from_mode(metadata.mode() & !SHARED))
}

/// Makes a file, or a folder and all that it holds, private. Links inside it are not followed.
///
/// A failure is only logged: some file systems have no permissions, and their data must still open.
pub fn make_private(path: &Path) {
    let Ok(metadata) = fs::metadata(path) else { return };
    let outcome = match private_permissions(&metadata) {
        Some(permissions) => fs::set_permissions(path, permissions),
        None if metadata.is_dir() && metadata.mode() & EVERYONE != 0 => {
            Err(io::Error::other("it belongs to another user"))
        }
        None => Ok(()),
    };
    if let Err(cause) = outcome {
        let path = path.display();
        return tracing::warn!(
            "cannot keep other users out of {path}: {cause}; use chown or chmod"
        );
    }
    for entry in fs::read_dir(path).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| !kind.is_symlink()) {
            make_private(&entry.path());
        }
    }
}
