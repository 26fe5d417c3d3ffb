//! The name of each process's trace.

use std::path::{Path, PathBuf};

/// The variables that give a rank and the number of ranks. A launcher that runs inside another comes first:
/// torchrun, Open MPI, MPICH, Slurm.
const LAUNCHERS: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// Each rank may have a recorder of its own, all with the same `output`, so the rank must be in the name.
pub fn trace_path(output: &Path, pid: u32, used: &[PathBuf]) -> PathBuf {
    let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let with = |path: &Path, part: String| path.with_extension(part + ".rwp");
    let first = match rank(&String::from_utf8_lossy(&environment)) {
        Some(rank) => with(output, format!("rank{rank}")),
        None => output.to_owned(),
    };
    // After an exec, one process has several traces.
    let (numbered, unique) = (with(&first, pid.to_string()), with(&first, format!("{pid}-{}", used.len())));
    [first, numbered].into_iter().find(|path| !used.contains(path)).unwrap_or(unique)
}

/// `None` for a process that runs alone.
fn rank(environment: &str) -> Option<u32> {
    let number = |name: &str| {
        environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
    };
    LAUNCHERS
        .iter()
        .find_map(|(rank, count)| number(rank).filter(|_| number(count).is_some_and(|count: u32| count > 1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_of_several_ranks_gives_the_rank() {
        assert_eq!(
            rank("SLURM_PROCID=1\0SLURM_STEP_NUM_TASKS=2\0LOCAL_RANK=3\0RANK=11\0WORLD_SIZE=16"),
            Some(11)
        );
        assert_eq!(rank("RANK=0\0WORLD_SIZE=1\0PMI_RANK=2\0PMI_SIZE=4"), Some(2));
        assert_eq!(rank("SLURM_PROCID=0\0RANKING=5"), None);
    }
}
