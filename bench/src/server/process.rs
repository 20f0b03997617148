//! Child processes: where they run, what they use, and their end.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::Pid;

const THIS_PROCESS: Pid = Pid::from_raw(0);

/// Pins this process to the last of its cores, and returns the others, for the servers.
pub fn split_cores() -> Result<CpuSet> {
    let mut others = sched_getaffinity(THIS_PROCESS)?;
    let cores: Vec<_> = (0..CpuSet::count())
        .filter(|&c| others.is_set(c) == Ok(true))
        .collect();
    ensure!(
        cores.len() > 1,
        "the generator and the server need a core each"
    );
    let mut own = CpuSet::new();
    own.set(cores[cores.len() - 1])?;
    others.unset(cores[cores.len() - 1])?;
    sched_setaffinity(THIS_PROCESS, &own)?;
    Ok(others)
}

/// Polls `done`, and returns whether it came true within `limit`.
pub fn wait_until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > limit {
            return false;
        }
        sleep(Duration::from_millis(2));
    }
    true
}

/// A child that ends when this is dropped, or when the generator dies.
pub struct Process {
    child: Child,
    stop: Signal,
}

impl Process {
    /// `stop` is the signal that asks the program to end.
    pub fn spawn(command: &mut Command, cores: CpuSet, stop: Signal) -> Result<Self> {
        let prepare = move || {
            sched_setaffinity(THIS_PROCESS, &cores)?;
            Ok(set_pdeathsig(stop)?)
        };
        // SAFETY: `prepare` makes two system calls, and neither allocates nor takes a lock.
        let child = unsafe { command.pre_exec(prepare) }.spawn();
        let child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        Ok(Self { child, stop })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    pub fn children(&self) -> Vec<Pid> {
        let pid = self.pid();
        let list = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
        let list = list.unwrap_or_default();
        list.split_whitespace()
            .flat_map(str::parse)
            .map(Pid::from_raw)
            .collect()
    }

    fn family(&self) -> Vec<Pid> {
        [vec![self.pid()], self.children()].concat()
    }

    /// User and kernel time of the process and its children, once they have finished their work.
    pub fn cpu_time(&self) -> Result<Duration> {
        let family = self.family();
        // The clock of a process that is running lags by up to a scheduler tick.
        wait_until(Duration::from_secs(2), || {
            !family.iter().any(|&pid| is_running(pid))
        });
        family
            .iter()
            .map(|&pid| Ok(Duration::from(ClockId::pid_cpu_clock_id(pid)?.now()?)))
            .sum()
    }

    /// Resident heap and shared memory of the process and its children, each page counted once.
    pub fn resident_bytes(&self) -> Result<u64> {
        let mut kib = 0;
        for pid in self.family() {
            for line in fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?.lines() {
                if let Some(("Pss_Anon" | "Pss_Shmem", size)) = line.split_once(':') {
                    kib += size.trim_end_matches("kB").trim().parse::<u64>()?;
                }
            }
        }
        Ok(kib * 1024)
    }
}

fn is_running(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|text| text.contains("State:\tR"))
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.has_ended() {
            return;
        }
        kill(self.pid(), self.stop).ok();
        if !wait_until(Duration::from_secs(30), || self.has_ended()) {
            self.child.kill().ok();
            self.child.wait().ok();
        }
    }
}
