//! The name of each process's trace.

use std::path::{Path, PathBuf};

use rewarp_trace::{Job, procfs};

/// The variables that give a rank, the number of ranks, and the job's name. A launcher that runs inside another comes
/// first: torchrun, Open MPI, MPICH, Slurm.
const LAUNCHERS: [(&str, &str, &[&str]); 4] = [
    ("RANK", "WORLD_SIZE", &["TORCHELASTIC_RUN_ID"]),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", &["PMIX_NAMESPACE"]),
    ("PMI_RANK", "PMI_SIZE", &[]),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
];

fn environment(pid: u32) -> String {
    procfs::text(format!("/proc/{pid}/environ"))
}

/// Each rank may have a recorder of its own, all with the same `output`, so the rank must be in the name.
pub fn trace_path(output: &Path, pid: u32, used: &[PathBuf]) -> PathBuf {
    let with = |path: &Path, part: String| path.with_extension(part + ".rwp");
    let first = match rank(&environment(pid)) {
        Some(rank) => with(output, format!("rank{rank}")),
        None => output.to_owned(),
    };
    // After an exec, one process has several traces.
    let (numbered, unique) = (with(&first, pid.to_string()), with(&first, format!("{pid}-{}", used.len())));
    [first, numbered].into_iter().find(|path| !used.contains(path)).unwrap_or(unique)
}

/// `None` for a process that runs alone.
pub fn job(pid: u32) -> Option<Job> {
    let (_, ranks, id) = place_in_job(&environment(pid))?;
    Some(Job { ranks, id, has_recorder_per_rank: rank(&environment(std::process::id())).is_some() })
}

fn rank(environment: &str) -> Option<u32> {
    place_in_job(environment).map(|(rank, ..)| rank)
}

fn place_in_job(environment: &str) -> Option<(u32, u32, Option<String>)> {
    let value =
        |name: &str| environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
    LAUNCHERS.iter().find_map(|(rank, count, names)| {
        let count = value(count)?.parse().ok().filter(|&count| count > 1)?;
        // torchrun calls every job "none" unless it is given a name.
        let parts: Vec<_> = names.iter().filter_map(|name| value(name)).filter(|&it| it != "none").collect();
        Some((value(rank)?.parse().ok()?, count, (!parts.is_empty()).then(|| parts.join("."))))
    })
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
