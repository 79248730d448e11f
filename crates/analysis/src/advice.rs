//! Chooses the action to recommend, and writes advice for a front end. Every command, magic and call that advice has is spelled here.

use vramscope_protocol::{
    action_kind::ActionKind,
    advice::{Advice, Suggestion, Tip, View},
    device::DeviceRef,
    holder::{Holders, Offer},
    problem::Problem,
};

use crate::actions::ActionInfo;

/// What `action` would free now: the cache as it is, and beyond the cache what the search found.
pub fn predicted(action: ActionKind, cached_bytes: u64, found: &Holders) -> Option<u64> {
    Some(cached_bytes + found.offer(action)?.saturating_sub(found.offer(ActionKind::EmptyCache).unwrap_or(0)))
}

/// The mildest safe action that frees all that can be had without loss.
///
/// `compact` is never chosen, because the program may have saved the address of a tensor that would move. `swap` slows
/// reads down, so it is chosen only if it frees more than the cache has.
pub fn recommend(cached_bytes: u64, found: Option<&Holders>) -> Option<Offer> {
    let remedies = || found.into_iter().flat_map(|found| &found.holders).flat_map(|it| &it.best_remedy);
    let swap =
        remedies().filter(|it| it.action == ActionKind::Swap).max_by_key(|it| it.size_bytes).map(|remedy| Offer {
            action: remedy.action,
            predicted_bytes: cached_bytes + remedy.size_bytes,
            may_free_more: false,
            part: Some(remedy.part.clone()),
        });
    if found.is_some_and(|found| found.may_hang_ranks) {
        return swap;
    }
    let swap = swap.filter(|offer| offer.predicted_bytes > 2 * cached_bytes);
    let reclaim = found.and_then(|found| {
        let offer = found.offers.iter().find(|offer| offer.action == ActionKind::Reclaim)?;
        let predicted_bytes = predicted(ActionKind::Reclaim, cached_bytes, found)?;
        // A holder's blocks may only become free for the program itself, if their segments have other blocks too.
        let frees_holder = remedies().any(|it| it.action == offer.action);
        (predicted_bytes > cached_bytes || offer.may_free_more || frees_holder)
            .then(|| Offer { predicted_bytes, ..offer.clone() })
    });
    let cache = Offer { action: ActionKind::EmptyCache, predicted_bytes: cached_bytes, ..Offer::default() };
    reclaim.or(swap).or((cached_bytes > 0).then_some(cache))
}

/// Where advice is read, with the device that it is about.
#[derive(Clone, Debug)]
pub enum FrontEnd {
    /// With no PID, a command has the word `PID`.
    Shell(Option<u32>, Option<DeviceRef>),
    Magic(Option<DeviceRef>),
    Python(Option<DeviceRef>),
    /// The page and `top`, which name their own buttons and tabs.
    Screen,
}

/// For text that is about no process in particular.
pub const ANY_SHELL: FrontEnd = FrontEnd::Shell(None, None);

/// The option that names this device, with a space before it. With no device it is empty.
pub fn device_flag(device: Option<&DeviceRef>) -> String {
    device.map(|device| format!(" --device {device}")).unwrap_or_default()
}

/// The button or the heading that does the same on a screen.
pub fn label_of(suggestion: &Suggestion) -> Option<&'static str> {
    match suggestion {
        Suggestion::Action { action } | Suggestion::ActionOn { action, .. } => Some(action.label()),
        Suggestion::Show { view: View::Holders | View::Growth } => Some("Holders"),
        Suggestion::Show { view: View::Owners } => Some("Owners"),
        Suggestion::Show { view: View::Peak } => Some("Peak"),
        _ => None,
    }
}

fn command(suggestion: &Suggestion, pid: Option<u32>, device: Option<&DeviceRef>) -> Option<String> {
    let (pid, device) = (pid.map_or("PID".into(), |pid| pid.to_string()), device_flag(device));
    Some(match suggestion {
        Suggestion::Action { action } => format!("vramscope {} {pid}{device}", action.command()),
        Suggestion::ActionOn { action, part } => {
            format!("vramscope {} {pid} {}{device}", action.command(), shlex::try_quote(part).ok()?)
        }
        Suggestion::Show { view: View::Holders } => format!("vramscope holders {pid}{device}"),
        Suggestion::Show { view: View::Growth } => format!("vramscope holders {pid}{device} --growth 5s"),
        Suggestion::Show { view: View::Owners } => format!("vramscope owners {pid}"),
        Suggestion::Show { view: View::Peak } => format!("vramscope peak {pid}"),
        Suggestion::Show { view: View::Processes } => "vramscope ps".into(),
        Suggestion::Setting { name, value } => format!("{name}={value}"),
        Suggestion::Code { line } => line.clone(),
        Suggestion::Show { view: View::Unknown } | Suggestion::Unknown => return None,
    })
}

fn magic(suggestion: &Suggestion, device: Option<&DeviceRef>) -> Option<String> {
    let flag = device_flag(device);
    match suggestion {
        Suggestion::Action { action } if action.is_done_by_probe() => Some(format!("%vram {}{flag}", action.command())),
        Suggestion::ActionOn { action, part } => {
            Some(format!("%vram {} {}{flag}", action.command(), shlex::try_quote(part).ok()?))
        }
        // Each search tells what has grown since the last.
        Suggestion::Show { view: View::Holders | View::Growth } => Some(format!("%vram{flag}")),
        Suggestion::Show { view: View::Owners } => Some("%vram owners".into()),
        Suggestion::Show { view: View::Peak } => Some("%%vram peak".into()),
        _ => command(suggestion, None, None),
    }
}

fn call(suggestion: &Suggestion, device: Option<&DeviceRef>) -> Option<String> {
    let argument = device.map(|device| format!("\"{device}\"")).unwrap_or_default();
    match suggestion {
        Suggestion::Action { action: ActionKind::SwapBack } => Some("vramscope.swap(back=True)".into()),
        Suggestion::Action { action } if action.is_done_by_probe() => {
            Some(format!("vramscope.{}({argument})", action.command().replace('-', "_")))
        }
        Suggestion::ActionOn { action, part } => {
            let device = device.map(|_| format!(", device={argument}")).unwrap_or_default();
            Some(format!("vramscope.{}({part:?}{device})", action.command()))
        }
        Suggestion::Show { view: View::Holders | View::Growth } => Some(format!("vramscope.holders({argument})")),
        Suggestion::Show { view: View::Owners } => Some("vramscope.owners()".into()),
        _ => command(suggestion, None, None),
    }
}

impl FrontEnd {
    /// The suggestion as it stands in a sentence. Code is in backticks. `None` for one from a newer version.
    pub fn spell(&self, suggestion: &Suggestion) -> Option<String> {
        let code = match (self, label_of(suggestion)) {
            (Self::Screen, Some(label)) => return Some(label.into()),
            (Self::Screen, None) => command(suggestion, None, None),
            (Self::Shell(pid, device), _) => command(suggestion, *pid, device.as_ref()),
            (Self::Magic(device), _) => magic(suggestion, device.as_ref()),
            (Self::Python(device), _) => call(suggestion, device.as_ref()),
        };
        code.map(|code| format!("`{code}`"))
    }

    pub fn sentence(&self, tip: &Tip) -> Option<String> {
        match &tip.suggestion {
            Some(suggestion) => Some(format!("{} {}", self.spell(suggestion)?, tip.text)),
            None => Some(tip.text.clone()),
        }
    }

    pub fn tips(&self, tips: &[Tip]) -> String {
        tips.iter().filter_map(|tip| self.sentence(tip)).collect::<Vec<_>>().join(" ")
    }

    pub fn advice(&self, advice: &Advice) -> String {
        self.tips(&advice.to_tips())
    }

    pub fn problem(&self, problem: &Problem) -> String {
        self.tips(&[&[Tip::say(&problem.detail)], &problem.tips[..]].concat())
    }
}

/// Advice that says these things, in this order.
pub fn advice_of(tips: impl IntoIterator<Item = Tip>) -> Advice {
    let mut tips: Vec<Tip> = tips.into_iter().filter(|tip| !tip.text.is_empty()).collect();
    let text = ANY_SHELL.tips(&tips);
    if tips.iter().all(|tip| tip.suggestion.is_none()) {
        tips.clear();
    }
    Advice { text, tips }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_safe_action_is_recommended_however_much_another_would_free() {
        let best = |cached, reclaimed| {
            let offers = [(ActionKind::Reset, 90), (ActionKind::Compact, 80), (ActionKind::Reclaim, reclaimed)];
            let offer = |(action, predicted_bytes)| Offer { action, predicted_bytes, ..Offer::default() };
            let found = Holders { offers: offers.map(offer).into(), ..Holders::default() };
            recommend(cached, Some(&found)).map(|offer| (offer.action, offer.predicted_bytes))
        };
        assert_eq!(best(0, 0), None);
        assert_eq!(best(5, 0), Some((ActionKind::EmptyCache, 5)));
        assert_eq!(best(5, 7), Some((ActionKind::Reclaim, 12)));
    }

    #[test]
    fn each_front_end_spells_one_tip_in_its_own_way() {
        let (tip, cpu) = (Tip::act(ActionKind::EmptyCache, "frees it."), Some(DeviceRef::Cpu));
        for (front_end, start) in [
            (FrontEnd::Shell(Some(41), cpu.clone()), "`vramscope empty-cache 41 --device cpu`"),
            (ANY_SHELL, "`vramscope empty-cache PID`"),
            (FrontEnd::Magic(None), "`%vram empty-cache`"),
            (FrontEnd::Python(cpu), "`vramscope.empty_cache(\"cpu\")`"),
            (FrontEnd::Screen, "Empty cache"),
        ] {
            assert_eq!(front_end.sentence(&tip).unwrap(), format!("{start} frees it."));
        }
    }

    #[test]
    fn text_that_looks_like_a_command_stays_as_it_is() {
        let advice = advice_of([Tip::say("`reset` is a variable."), Tip::show(View::Holders, "lists it.")]);
        assert_eq!(FrontEnd::Magic(None).advice(&advice), "`reset` is a variable. `%vram` lists it.");
    }

    #[test]
    fn a_suggestion_from_a_newer_version_is_left_out() {
        let json = r#"{"advice": "", "tips": [{"suggestion": {"kind": "pray"}, "text": "helps."}, {"text": "Wait."}]}"#;
        assert_eq!(ANY_SHELL.advice(&serde_json::from_str(json).unwrap()), "Wait.");
    }
}
