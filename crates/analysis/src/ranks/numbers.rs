//! Reads ranks from files' paths and from a log's prefixes. A number that could be a PID, a step or LoRA's rank is none.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::LazyLock,
};

use regex_lite::{Captures, Regex};

/// A number after one of these words is not a rank's.
const OTHER_COUNTS: [&str; 25] = [
    "step",
    "steps",
    "iter",
    "iteration",
    "epoch",
    "pid",
    "checkpoint",
    "ckpt",
    "attempt",
    "version",
    "seed",
    "run",
    "trial",
    "fold",
    "job",
    "lora",
    "adapter",
    "low",
    "svd",
    "matrix",
    "node",
    "host",
    "tp",
    "pp",
    "mp",
];

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("it is a constant")
}

fn ends_in_other_count(text: &str) -> bool {
    let text = text.to_lowercase();
    let mut words = text.trim_end_matches(['-', '_', '=', '.', ' ']).rsplit(|c: char| !c.is_alphabetic());
    words.find(|word| *word != "rank").is_some_and(|word| OTHER_COUNTS.contains(&word))
}

/// The last number after `rank`, or the folder that torchrun makes for a rank.
fn named(path: &str) -> Option<u32> {
    static NAMED: LazyLock<Regex> = LazyLock::new(|| regex(r"(?i)rank[-_=. ]?(\d+)|attempt_\d+/(\d+)/"));
    let found = NAMED.captures_iter(path).filter(|found| {
        let is_other = found.get(0).is_some_and(|whole| ends_in_other_count(&path[..whole.start()]));
        found.get(2).is_some() || !is_other
    });
    found.last()?.iter().flatten().last()?.as_str().parse().ok()
}

/// The text around the numbers, and the numbers.
fn split(text: &str) -> (Vec<&str>, Vec<u64>) {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| regex(r"\d+"));
    (NUMBER.split(text).collect(), NUMBER.find_iter(text).map(|it| it.as_str().parse().unwrap_or(u64::MAX)).collect())
}

/// A key by which `step_9` comes before `step_10`.
pub fn natural_order(path: &str) -> Vec<(String, Option<u64>)> {
    let (texts, numbers) = split(path);
    texts.into_iter().enumerate().map(|(at, text)| (text.into(), numbers.get(at).copied())).collect()
}

/// Among names that are alike but for their numbers, the one number that counts from zero.
fn counted(names: &[&str]) -> Vec<Option<u32>> {
    let parts: Vec<_> = names.iter().map(|name| split(name)).collect();
    let mut alike = BTreeMap::<_, Vec<&Vec<u64>>>::new();
    parts.iter().for_each(|(texts, numbers)| alike.entry(texts).or_default().push(numbers));
    let place_of = |(texts, all): (&&Vec<&str>, &Vec<&Vec<u64>>)| {
        let could_be_rank = |at: &usize| {
            let values: BTreeSet<_> = all.iter().map(|numbers| numbers[*at]).collect();
            // The files of some ranks may be missing.
            let is_small = values.last().is_some_and(|last| *last < 4 * values.len() as u64 + 8);
            let is_array_task = *at == 1 && texts[0].ends_with("slurm-") && texts[1] == "_";
            let is_other = is_array_task || texts[*at].ends_with(".log.") || ends_in_other_count(texts[*at]);
            values.len() > 1 && values.contains(&0) && is_small && !is_other
        };
        <[usize; 1]>::try_from((0..all[0].len()).filter(could_be_rank).collect::<Vec<_>>()).ok()
    };
    let places: BTreeMap<_, _> = alike.iter().map(|group| (*group.0, place_of(group))).collect();
    parts.iter().map(|(texts, numbers)| places[texts].map(|[at]| numbers[at] as u32)).collect()
}

/// `paths` are all of a job's files, also those with nothing in them, since they show which number counts the ranks.
pub fn in_paths(paths: &[String]) -> Vec<Option<u32>> {
    let Some(first) = paths.first() else { return Vec::new() };
    // A folder that all files are in says nothing of any one, unless it is torchrun's or the only rank's own.
    let is_shared = |end: &usize| paths.iter().all(|path| path.starts_with(&first[..*end]));
    let ends: Vec<_> = first.match_indices('/').map(|(at, _)| at + 1).filter(is_shared).collect();
    let is_torchruns = |end: &&usize| first[**end..].starts_with("attempt_");
    let start = ends.iter().rfind(is_torchruns).or(ends.last()).copied().unwrap_or(0);
    let start = if first.starts_with("attempt_") { 0 } else { start };
    let own: Vec<_> = paths.iter().map(|path| &path[start..]).collect();
    let files: Vec<_> = own.iter().map(|path| path.rsplit('/').next().unwrap_or(path)).collect();
    let (by_file, by_path) = (counted(&files), counted(&own));
    let folder = first[..start].trim_end_matches('/').rsplit('/').next().filter(|name| name.starts_with("rank"));
    let of_folder = folder.filter(|_| paths.len() == 1).and_then(named);
    // torchrun numbers its folders on each host, and Hydra numbers its runs.
    let hosts: BTreeSet<_> = paths.iter().filter_map(|path| Some(torchrun_folder(path)?.0)).collect();
    let rank = |at: usize| match torchrun_folder(&paths[at]) {
        Some(_) if hosts.len() > 1 => named(files[at]),
        _ => named(own[at]).or(by_file[at]).or(by_path[at].filter(|_| !paths[at].contains("multirun/"))).or(of_folder),
    };
    (0..paths.len()).map(rank).collect()
}

/// The folder of one host's launch, and in that the folder of one rank.
pub fn torchrun_folder(path: &str) -> Option<(&str, &str)> {
    static FOLDER: LazyLock<Regex> = LazyLock::new(|| regex(r"attempt_\d+/\d+/"));
    FOLDER.find(path).map(|found| (&path[..found.start()], &path[..found.end()]))
}

fn place_and_number(label: Captures) -> Option<(Range<usize>, u32)> {
    Some((label.get(0)?.range(), label.iter().flatten().last()?.as_str().parse().ok()?))
}

/// Each rank's lines of a log in which torchrun, Slurm or MPI has put a rank before them.
pub fn in_log(text: &str) -> BTreeMap<u32, String> {
    // The first kind that the log has counts: torchrun's `default` has only the rank on its host.
    static LABELS: LazyLock<[Regex; 3]> =
        LazyLock::new(|| [r"\[rank(\d+)\]", r"\[default(\d+)\]|^\[\d+,(\d+)\]<std", r"^ *(\d{1,5}): "].map(regex));
    let lines = || text.split(['\n', '\r']);
    let by_label = |(label, sign): (&Regex, &str)| {
        let mut ranks = BTreeMap::<u32, String>::new();
        let (mut outer, mut pieces) = (BTreeSet::new(), Vec::new());
        for line in lines().filter(|line| line.contains(sign)) {
            // One rank's line may follow another's progress bar. In `[rank1]:[rank9]:`, the first is the rank on the host.
            let mut labels = label.captures_iter(line).filter_map(place_and_number).peekable();
            let mut is_inner = false;
            while let Some((place, number)) = labels.next() {
                let end = labels.peek().map_or(line.len(), |(next, _)| next.start);
                let is_outer = end < line.len() && line[place.end..end].trim_matches([':', ' ']).is_empty();
                match is_outer {
                    true => _ = outer.insert(number),
                    false => pieces.push((number, is_inner, &line[place.start..end])),
                }
                is_inner = is_outer;
            }
        }
        for (number, _, piece) in
            pieces.into_iter().filter(|(number, is_inner, _)| *is_inner || !outer.contains(number))
        {
            ranks.entry(number).or_default().extend([piece, "\n"]);
        }
        ranks
    };
    // A bare number starts a line of many a log, but a rank prints several lines.
    let is_plausible = |ranks: &BTreeMap<u32, String>| ranks.values().any(|text| text.lines().count() > 1);
    let [by_rank, by_host, bare] = &*LABELS;
    [(by_rank, "[rank"), (by_host, "]")]
        .into_iter()
        .map(by_label)
        .find(|ranks| !ranks.is_empty())
        .unwrap_or_else(|| Some(by_label((bare, ": "))).filter(is_plausible).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_a_rank_only_where_it_counts_ranks() {
        for (paths, expected) in [
            ("lora_rank16/mem_0.pickle lora_rank16/mem_2.pickle", "0 2"),
            ("rank16/mem_0.pickle rank16/mem_2.pickle", "0 2"),
            ("a/lora_rank16/0.log a/lora_rank16/1.log a/notes.txt", "0 1 -"),
            ("a/lora_rank16_rank2.log a/lora_rank16.log", "2 -"),
            ("a/41242.pickle a/41244.pickle", "- -"),
            ("a/step_1.pickle a/step_2.pickle", "- -"),
            ("a/iteration_10/mem_0.pkl a/iteration_10/mem_2.pkl a/iteration_12_exit/mem_2.pkl", "0 2 2"),
            ("a/rank0/err.log a/rank1/err.log a/job.log", "0 1 -"),
            ("x/attempt_0/2/stderr.log x/attempt_0/2/error.json", "2 2"),
            ("a/x/attempt_0/1/error.json a/y/attempt_0/1/error.json", "- -"),
            ("t.log.0.gz t.log.1.gz t.1.log t.2.log t-2026-12-01.log t-2026-12-02.log", "- - - - - -"),
            ("lora_rank_0.log lora_rank_4.log node_rank_0.log node_rank_1.log node0.log node1.log", "- - - - - -"),
            ("slurm-88_0.out slurm-88_1.out 88_0_log.out 88_1_log.out", "- - 0 1"),
            ("multirun/0/train.log multirun/1/train.log", "- -"),
            ("tp_rank_00_pp_rank_01.log tp_rank_01_pp_rank_01.log", "- -"),
            ("slurm-7781-0.out slurm-7781-1.out gpu0/x.log gpu1/x.log", "0 1 0 1"),
        ] {
            let found = in_paths(&paths.split(' ').map(String::from).collect::<Vec<_>>());
            let found: Vec<_> = found.iter().map(|rank| rank.map_or("-".into(), |rank| rank.to_string())).collect();
            assert_eq!(found.join(" "), expected, "{paths}");
        }
    }

    #[test]
    fn a_line_goes_to_the_rank_in_its_prefix_also_after_a_progress_bar() {
        let ranks = in_log(" 45%|##| [rank10]: a\r[default2]:[rank10]: b\nc\n[rank0]: d");
        assert_eq!(ranks, [(0, "[rank0]: d\n".into()), (10, "[rank10]: a\n[rank10]: b\n".into())].into());
        let ranks = in_log("[default0]: 20%|#|[default3]:a");
        assert_eq!(ranks, [(0, "[default0]: 20%|#|\n".into()), (3, "[default3]:a\n".into())].into());
        assert_eq!(in_log("[rank1]:a\n[rank1]:[rank9]: b"), [(9, "[rank9]: b\n".into())].into());
        assert_eq!(Vec::from_iter(in_log(" 3: a\n 3: b\n12: c").into_keys()), [3, 12]);
    }
}
