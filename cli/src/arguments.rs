//! The command line's grammar. Each action's subcommand follows from its variant.

use std::{
    ffi::{OsStr, OsString},
    path::PathBuf,
    time::Duration,
};

use clap::{
    Arg, ArgAction, ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand,
    builder::{PossibleValue, TypedValueParser},
};
use vramscope_analysis::actions::ActionInfo;
use vramscope_analysis::peaks::MAX_BATCH;
use vramscope_protocol::{
    action_kind::ActionKind,
    cleanup::LADDER,
    device::DeviceRef,
    process_id::ProcessId,
    rescue::{RescueChange, RescueLevel},
};
use vramscope_render::typed::{duration, rescue_level, seconds, seconds_or_off, size, size_or_off};

const EXAMPLES: &str = "Examples:
  vramscope serve                  the dashboard, for every process on this host
  vramscope top                    the same in the terminal
  vramscope attach 4121            load a probe into a running program
  vramscope run -- python train.py start a script with a probe
  vramscope holders 4121           show what keeps a process's memory alive
  vramscope reclaim 4121           free what no variable needs";

/// See where a process's GPU memory is, find what holds it, and get it back without a restart.
#[derive(Parser)]
#[command(name = "vramscope", version, after_help = EXAMPLES, subcommand_required = true, arg_required_else_help = true)]
struct Cli {
    /// Print JSON, in the same format as the HTTP API
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve the dashboard and the HTTP API. The token is VRAMSCOPE_TOKEN, or is generated
    Serve(Serve),
    /// Watch GPUs and processes in the terminal, and act on them
    Top(Top),
    /// List the processes that hold GPU memory or have a probe
    Ps(Chosen),
    /// Show what keeps a process's memory alive
    Holders(Holders),
    /// Show which library or purpose each byte of a process's memory belongs to
    Owners(Owners),
    /// Record the next PyTorch step, and show what uses memory at the peak and how to lower the peak
    Peak(Peak),
    /// Load a probe into a running Python or CUDA program
    Attach {
        /// The process, as `vramscope ps` lists it
        #[arg(value_parser = pid)]
        pid: u32,
        /// Never use ptrace. Only a Jupyter kernel can then be attached to, once its cell has ended
        #[arg(long)]
        no_trace: bool,
    },
    /// Run a command with a probe in each of its processes that uses Python or CUDA
    Run {
        /// Also record which line allocates each of PyTorch's blocks. An allocation then takes about 2 µs longer
        #[arg(long)]
        stacks: bool,
        /// Record the command's processes and their errors in this folder, which all hosts of a job may share
        #[arg(long, value_name = "DIR")]
        record: Option<PathBuf>,
        /// Record the first steady PyTorch step, and print what `vramscope peak` would
        #[arg(long)]
        peak: bool,
        /// That step's batch size [default: what the step's DataLoader or layers show]
        #[arg(long, requires = "peak", value_parser = clap::value_parser!(u64).range(1..=MAX_BATCH))]
        batch: Option<u64>,
        /// Print nothing about growing memory, rescues or the errors that the program caught
        #[arg(long)]
        quiet: bool,
        #[command(flatten)]
        rescue: RescueFlags,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Show or change what happens when the driver refuses a process memory
    Rescue {
        /// The process, as `vramscope ps` lists it
        #[arg(value_parser = pid)]
        pid: u32,
        #[command(flatten)]
        settings: RescueFlags,
    },
    #[command(hide = true)]
    RescueHelper { request: String },
    /// Free GPU memory with the least harm: empty caches, then reclaim, park, reset or kill idle processes
    Cleanup(Cleanup),
    /// List the actions that were done, and who requested them
    Log(Kept),
    #[command(hide = true)]
    Checkpoint { job: String },
    #[command(hide = true)]
    RecordJob { folder: PathBuf, process: ProcessId },
    /// Load the probe and %vram into every IPython kernel that this user starts from now on
    Install {
        /// Instead, give every program of this Python environment a probe once it imports a GPU library
        #[arg(long)]
        scripts: bool,
    },
    /// Undo `install`
    Uninstall,
    /// Record this host to a file until interrupted
    Record(Record),
    /// Show a PyTorch snapshot or a recording in the browser or, with no file, the latest out-of-memory error
    Open(Open),
    /// Print a snapshot's or a recording's figures, peak, leaks and out-of-memory errors
    Report(Report),
    /// Read an out-of-memory message from standard input, and show the cause and the fix
    Explain {
        /// Read this log instead
        file: Option<PathBuf>,
    },
    /// Check what works on this machine, and show how to fix what does not
    Doctor,
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    #[command(skip)]
    Act(ActionKind, Act, Vec<String>),
}

#[derive(Args)]
pub struct Chosen {
    /// NVML's index, a UUID or `cpu` [default: every GPU]
    #[arg(long)]
    pub device: Option<DeviceRef>,
}

#[derive(Args)]
#[command(next_help_heading = "Rescue")]
pub struct RescueFlags {
    /// What may be done to idle processes when memory is refused: off, empty-cache, reclaim or park [at first: empty-cache]
    #[arg(long, value_name = "UP_TO", value_parser = rescue_level)]
    rescue: Option<RescueLevel>,
    /// Reclaim or park only processes that have been idle for this long. For a cache, a minute is enough [at first: 1h]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    idle: Option<f64>,
    /// Let a refused allocation wait this long for another job to free memory [at first: off]
    #[arg(long, value_name = "TIME", value_parser = seconds_or_off)]
    wait: Option<f64>,
    /// Give PyTorch up to this much host RAM for what does not fit [at first: off]
    #[arg(long, value_name = "SIZE", value_parser = size_or_off)]
    spill: Option<u64>,
    /// Park the process once it has been idle for this long. It wakes at its next CUDA call [at first: off]
    #[arg(long, value_name = "TIME", value_parser = seconds_or_off)]
    park_after: Option<f64>,
}

impl From<RescueFlags> for RescueChange {
    fn from(RescueFlags { rescue, idle, wait, spill, park_after }: RescueFlags) -> Self {
        Self { rescue, idle_seconds: idle, wait_seconds: wait, spill_bytes: spill, park_after_seconds: park_after }
    }
}

#[derive(Args)]
pub struct Top {
    /// The links that `vramscope serve` printed on other hosts, or recordings [default: this host]
    #[arg(value_name = "LINK|FILE")]
    pub sources: Vec<String>,
    /// The time between two samples
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "2s")]
    pub interval: Duration,
    /// Show this host even if it has no GPU and no probe
    #[arg(long, conflicts_with = "sources")]
    pub live: bool,
}

#[derive(Args)]
pub struct Listen {
    /// The address to listen on. Use a TLS proxy for any address other than loopback
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on. 0 picks a free port [default: 8642, or the next free port]
    #[arg(long)]
    pub port: Option<u16>,
    /// A name by which browsers reach the server, such as a proxy's. May be repeated
    #[arg(long, value_name = "NAME")]
    pub allow_host: Vec<String>,
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub listen: Listen,
    /// Keep history and the token here, so that links and open pages still work after a restart
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// The maximum size of the history. 0 keeps only the log of actions
    #[arg(long, value_name = "SIZE", value_parser = size, default_value = "500MiB")]
    pub history_limit: u64,
    /// Refuse every action
    #[arg(long)]
    pub read_only: bool,
    /// Make room for any process with a probe that runs out of memory, by up to: empty-cache, reclaim or park
    #[arg(long, value_name = "UP_TO", value_parser = rescue_level, conflicts_with = "read_only")]
    pub rescue: Option<RescueLevel>,
    /// Reclaim or park only processes that have been idle for this long. For a cache, a minute is enough
    #[arg(long, value_name = "TIME", value_parser = seconds, default_value = "1h", requires = "rescue")]
    pub idle: f64,
    /// For the Jupyter extension. Each line of standard input is a JSON object with the notebook of each kernel's id.
    /// The server exits when that closes, so that it does not outlive even a killed Jupyter
    #[arg(long, hide = true)]
    pub supervised: bool,
}

#[derive(Args)]
pub struct Kept {
    /// The folder with the history, if the server was given a --data-dir
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
}

#[derive(Args)]
pub struct Cleanup {
    /// Stop as soon as one GPU that CUDA_VISIBLE_DEVICES allows has this much free, and fail if none does [default:
    /// free all that is allowed]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub need: Option<u64>,
    /// Beyond emptying caches, touch only processes that have been idle for this long
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "1h")]
    pub idle: Duration,
    /// The strongest action to use
    #[arg(long, value_name = "ACTION", value_parser = Rung, default_value = "empty-cache")]
    pub up_to: ActionKind,
    /// Wait this long for free memory, if --need cannot be met immediately
    #[arg(long, value_name = "TIME", value_parser = duration, requires = "need")]
    pub wait: Option<Duration>,
    /// Touch only these processes. May be repeated
    #[arg(long, value_name = "P", value_parser = pid, value_delimiter = ',')]
    pub pid: Vec<u32>,
    /// Touch only these users' processes. May be repeated
    #[arg(long, value_name = "U", value_delimiter = ',')]
    pub user: Vec<String>,
    /// Touch only Jupyter kernels
    #[arg(long)]
    pub notebooks: bool,
    /// Skip processes with this text, glob or regular expression in their name, command, user or container. May be
    /// repeated
    #[arg(long, value_name = "PATTERN")]
    pub exclude: Vec<String>,
    /// NVML's index or a UUID [default: every GPU]
    #[arg(long)]
    pub device: Option<DeviceRef>,
    #[command(flatten)]
    pub kept: Kept,
    /// Print the plan, and touch nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Run the plan without asking for confirmation
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Args)]
pub struct Holders {
    /// The process, as `vramscope ps` lists it
    #[arg(value_parser = pid)]
    pub pid: u32,
    #[command(flatten)]
    pub chosen: Chosen,
    /// List every holder, and not only the largest
    #[arg(long)]
    pub all: bool,
    /// Search twice, this far apart, and sort the holders by growth
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub growth: Option<Duration>,
}

#[derive(Args)]
pub struct Owners {
    /// The process, as `vramscope ps` lists it
    #[arg(value_parser = pid)]
    pub pid: u32,
    /// NVML's index or a UUID [default: every GPU]
    #[arg(long)]
    pub device: Option<DeviceRef>,
    /// Explain every owner, and not only the large ones
    #[arg(long)]
    pub all: bool,
}

#[derive(Args)]
pub struct Peak {
    /// The process, as `vramscope ps` lists it
    #[arg(value_parser = pid)]
    pub pid: u32,
    /// The step's batch size [default: what the step's DataLoader or layers show]
    #[arg(long, value_name = "N")]
    pub batch: Option<u64>,
    /// NVML's index, a UUID or `cpu` [default: the GPU with the highest peak, or else cpu]
    #[arg(long)]
    pub device: Option<DeviceRef>,
    /// How long to wait for a whole step [default: 1min]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub wait: Option<Duration>,
}

#[derive(Args)]
pub struct Record {
    /// The file to write. It is compressed if its name ends in .gz
    pub file: PathBuf,
    /// Stop after this long, as in 90s or 2h
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub duration: Option<Duration>,
    /// The recording's title on the page
    #[arg(long)]
    pub label: Option<String>,
    /// Also record holders: after each cell, and after a script's leak, action or step. The file then contains variable names
    #[arg(long)]
    pub holders: bool,
}

#[derive(Args)]
pub struct Open {
    /// A snapshot or a recording; or the files of a job's ranks, or their folder
    pub file: Vec<PathBuf>,
    /// An earlier snapshot, to compare with by line
    #[arg(long, value_name = "FILE", requires = "file")]
    pub against: Option<PathBuf>,
    #[command(flatten)]
    pub listen: Listen,
    /// Only print the address
    #[arg(long)]
    pub no_browser: bool,
}

// The file is optional only to clap, which takes it for --html's value in `report --html FILE`.
#[derive(Args)]
#[command(override_usage = "vramscope report [OPTIONS] <FILE>...")]
pub struct Report {
    /// A snapshot or a recording; or the snapshots, recordings and error files of a job's ranks, or their folder
    #[arg(required_unless_present = "html")]
    pub file: Vec<PathBuf>,
    /// An earlier snapshot, to compare with by line
    #[arg(long, value_name = "FILE")]
    pub against: Option<PathBuf>,
    /// Only the GPU that has this number in the file
    #[arg(long)]
    pub device: Option<u32>,
    /// Also write a self-contained HTML page; - prints only the page [default: FILE's name with .html, in this folder]
    #[arg(long, value_name = "PAGE")]
    pub html: Option<Option<PathBuf>>,
    /// Fail if there is a leak
    #[arg(long)]
    pub fail_on_leak: bool,
    /// Fail if more than this was in use on a GPU
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_peak: Option<u64>,
}

#[derive(Args)]
pub struct Act {
    /// The process, as `vramscope ps` lists it
    #[arg(value_parser = pid)]
    pub pid: u32,
    #[command(flatten)]
    pub chosen: Chosen,
    /// Show what would be freed and lost, and touch nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask for confirmation
    #[arg(long, short)]
    pub yes: bool,
    /// Only `wake` has it.
    #[arg(skip)]
    pub wait: Option<Duration>,
}

/// A type, so that completions can offer the rungs.
#[derive(Clone)]
struct Rung;

impl TypedValueParser for Rung {
    type Value = ActionKind;

    fn parse_ref(&self, command: &clap::Command, arg: Option<&Arg>, typed: &OsStr) -> Result<ActionKind, clap::Error> {
        let parse = |typed: &str| {
            let name = typed.trim().to_lowercase().replace('_', "-");
            LADDER
                .into_iter()
                .find(|rung| rung.command() == name)
                .ok_or("`--up-to` must be empty-cache, reclaim, park, reset or kill")
        };
        parse.parse_ref(command, arg, typed)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(LADDER.into_iter().map(|rung| rung.command().into())))
    }
}

fn pid(typed: &str) -> Result<u32, &'static str> {
    typed.trim().parse().map_err(|_| "a PID is a whole number. `vramscope ps` lists the PIDs")
}

fn action_command(action: ActionKind) -> clap::Command {
    let command = Act::augment_args(clap::Command::new(action.command())).about(action.summary()).display_order(100);
    let command =
        command.after_help(format!("Examples:\n  vramscope {} {}", action.command(), action.definition().example));
    let command = match action.definition().needs_gpu {
        true => command.mut_arg("device", |device| device.help("NVML's index or a UUID [default: every GPU]")),
        false => command,
    };
    let holders = Arg::new("holder").required(true).action(ArgAction::Append).value_name("HOLDER");
    let holders = holders.help("A variable, a part such as model._cache, or an id");
    match action {
        ActionKind::EmptyCache => command.alias("empty_cache"),
        // The driver parks a process on all its GPUs at once.
        ActionKind::Park => command.mut_arg("device", |device| device.hide(true)),
        ActionKind::Wake => command.arg(
            Arg::new("wait")
                .long("wait")
                .value_name("TIME")
                .value_parser(duration)
                .help("Wait this long for enough free GPU memory"),
        ),
        ActionKind::Swap => command.arg(holders.required(false).required_unless_present("back")).arg(
            Arg::new("back")
                .long("back")
                .action(ArgAction::SetTrue)
                .help("Return the memory to the GPU. With no holder, return all of it"),
        ),
        _ if action.takes_holders() => command.arg(holders),
        _ => command,
    }
}

fn interpret(matches: &ArgMatches) -> Result<Command, clap::Error> {
    let action = |name| ActionKind::ALL.into_iter().find(|action| action.command() == name);
    let Some((action, own)) = matches.subcommand().and_then(|(name, own)| Some((action(name)?, own))) else {
        return Command::from_arg_matches(matches);
    };
    let holders = own.try_get_many("holder").ok().flatten().into_iter().flatten().cloned().collect();
    let wait = own.try_get_one("wait").ok().flatten().copied();
    let action = if own.try_get_one("back").ok().flatten() == Some(&true) { ActionKind::SwapBack } else { action };
    Ok(Command::Act(action, Act { wait, ..Act::from_arg_matches(own)? }, holders))
}

pub fn grammar() -> clap::Command {
    let with_examples = |command: clap::Command| {
        let is_its = |line: &&str| {
            line.split_whitespace().skip_while(|word| !word.ends_with("vramscope")).nth(1) == Some(command.get_name())
        };
        let own: String =
            include_str!("examples.txt").lines().filter(is_its).map(|line| format!("\n  {line}")).collect();
        command.after_help(format!("Examples:{own}"))
    };
    Command::augment_subcommands(Cli::command())
        .mut_subcommands(with_examples)
        .subcommands(ActionKind::ALL.into_iter().filter(|action| action.has_own_command()).map(action_command))
}

/// The command, and whether `--json` was given. It exits on a mistake or `--help`.
pub fn parse() -> (Command, bool) {
    let matches = grammar().get_matches();
    (interpret(&matches).unwrap_or_else(|error| error.exit()), matches.get_flag("json"))
}
