//! A process's rank and job, from the variables that torchrun, MPI, Ray and Slurm start it with.

use vramscope_protocol::{
    process::{Job, JobPlace},
    text::clip,
};

const MAX_NAME: usize = 80;

/// The innermost launcher counts, as torchrun may run under `srun`.
pub fn place(variable: impl Fn(&str) -> Option<String>, parent_pid: u32) -> JobPlace {
    let first = |names: &[&str]| names.iter().find_map(|name| variable(name).filter(|value| !value.is_empty()));
    let number = |names: &[&str]| names.iter().find_map(|name| variable(name)?.parse::<u32>().ok());
    let of_torch = || {
        let local = number(&["RANK", "LOCAL_RANK"])?;
        // Lightning sets no RANK, and does not say how many ranks the earlier nodes have.
        let rank = number(&["RANK"]).or((number(&["NODE_RANK", "GROUP_RANK"]).unwrap_or(0) == 0).then_some(local));
        let address = || Some(format!("{}:{}", first(&["MASTER_ADDR"])?, first(&["MASTER_PORT"])?));
        let launcher = if variable("TORCHELASTIC_RUN_ID").is_some() { "torchrun" } else { "PyTorch" };
        let size = number(&["WORLD_SIZE"]);
        let name = address().map(|address| format!("{launcher} job at {address}"));
        Some((rank, name.or(size.map(|_| format!("{launcher} job under PID {parent_pid}"))), size))
    };
    let of_slurm = || {
        let size = number(&["SLURM_STEP_NUM_TASKS"]).filter(|size| *size > 1)?;
        let name = format!("Slurm job {}.{}", first(&["SLURM_JOB_ID"])?, first(&["SLURM_STEP_ID"])?);
        Some((number(&["SLURM_PROCID"]), Some(name), Some(size)))
    };
    let of_mpi = || {
        let rank = number(&["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"])?;
        let id = first(&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]).unwrap_or(format!("under PID {parent_pid}"));
        Some((Some(rank), Some(format!("MPI job {id}")), number(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])))
    };
    // Ray starts workers ahead of time, with no job in their environment. So they go by the node's raylet.
    let of_ray = || Some((None, Some(format!("Ray workers of PID {}", first(&["RAY_RAYLET_PID"])?)), None));
    // `srun` gives its tasks MPI's variables too, and `mpirun` starts one task of Slurm's on each node.
    let is_srun = variable("OMPI_COMM_WORLD_RANK").is_none() && variable("MPI_LOCALRANKID").is_none();
    let found = of_torch().or_else(of_ray).or_else(|| of_slurm().filter(|_| is_srun)).or_else(of_mpi);
    let (rank, name, size) = found.unwrap_or_default();
    JobPlace { rank, job: name.map(|name| Job { name: clip(&name, MAX_NAME), size }) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launcher_gives_a_rank_and_a_job() {
        let slurm = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4";
        for (environment, rank, name) in [
            (format!("{slurm} PMI_RANK=3"), Some(3), Some("Slurm job 7.0")),
            (
                format!("{slurm} RANK=25 MASTER_ADDR=a MASTER_PORT=1 TORCHELASTIC_RUN_ID=none"),
                Some(25),
                Some("torchrun job at a:1"),
            ),
            (format!("{slurm} OMPI_COMM_WORLD_RANK=9 PMIX_NAMESPACE=x"), Some(9), Some("MPI job x")),
            ("LOCAL_RANK=1 NODE_RANK=0 MASTER_ADDR=a MASTER_PORT=1".into(), Some(1), Some("PyTorch job at a:1")),
            ("LOCAL_RANK=1 NODE_RANK=1 MASTER_ADDR=a MASTER_PORT=1".into(), None, Some("PyTorch job at a:1")),
            ("RAY_RAYLET_PID=5 RAY_JOB_ID=01000000".into(), None, Some("Ray workers of PID 5")),
            ("SLURM_JOB_ID=7 SLURM_PROCID=0".into(), None, None),
        ] {
            let variable = |wanted: &str| {
                environment.split(' ').find_map(|pair| Some(pair.strip_prefix(wanted)?.strip_prefix('=')?.into()))
            };
            let JobPlace { rank: found, job } = place(variable, 1);
            assert_eq!((found, job.as_ref().map(|job| &*job.name)), (rank, name));
        }
    }
}
