use std::fs;

#[test]
fn default_budgets_follow_the_tightest_limit_on_memory() {
    let root = tempfile::tempdir().unwrap();
    let memory_with = |path: &str, text: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        super::memory(root.path())
    };
    assert_eq!(memory_with("proc/self/cgroup", "4:memory:/docker/x\n0::/slice/unit\n"), None);
    assert_eq!(memory_with("proc/meminfo", "MemTotal:    8 kB\nMemFree: 1 kB\n"), Some(8192));
    assert_eq!(memory_with("sys/fs/cgroup/slice/unit/memory.max", "max\n"), Some(8192));
    assert_eq!(memory_with("sys/fs/cgroup/slice/memory.max", "4096\n"), Some(4096));
    assert_eq!(memory_with("sys/fs/cgroup/memory/memory.limit_in_bytes", "1024\n"), Some(1024));
}
