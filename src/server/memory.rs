//! How much memory the process may use, which the default budgets are fitted to.

use std::{fs, path::Path, sync::LazyLock};

/// The machine's memory, or less under a container's or service's limit. Known only on Linux.
pub(super) static MEMORY: LazyLock<Option<u64>> = LazyLock::new(|| memory(Path::new("/")));

/// Reads `proc` and `sys` under `root`.
pub fn memory(root: &Path) -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let info = read("proc/meminfo".as_ref());
    let total = info.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"));
    let mut least = total?.trim().parse::<u64>().ok()? * 1024;

    // Each line is `number:controllers:/path`, and version 2 has no controllers.
    for line in read("proc/self/cgroup".as_ref()).lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        // A parent's limit binds too, and a container sees its own group as the mount's root.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let limit = read(&Path::new(mount).join(group).join(file));
            least = least.min(limit.trim().parse().unwrap_or(u64::MAX));
        }
    }
    Some(least)
}

#[cfg(test)]
mod tests;
