//! Makes calls that may never return, as on a GPU that has fallen off the bus. They run on a helper thread, and one that
//! is stuck is left behind with its item.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError},
    },
    thread,
    time::Duration,
};

/// A sound driver may keep a caller for a good part of this, while a process starts or exits.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// Items, each with its place.
type Batch<T> = Vec<(usize, T)>;
type Job<T> = Box<dyn FnOnce() -> Batch<T> + Send>;

type Helper<T> = (Sender<Job<T>>, Receiver<Batch<T>>);

pub struct TimeoutRunner<T> {
    helper: Option<Helper<T>>,
    /// By item: where its stuck helper will answer, if it ever does.
    stuck: BTreeMap<usize, Receiver<Batch<T>>>,
}

impl<T> Default for TimeoutRunner<T> {
    fn default() -> Self {
        Self { helper: None, stuck: BTreeMap::new() }
    }
}

impl<T: Clone + Send + 'static> TimeoutRunner<T> {
    /// Applies `work` to each item, and returns those for which it hangs.
    pub fn on_each<'a>(
        &mut self,
        items: &'a mut [T],
        work: impl Fn(&mut T) + Clone + Send + 'static,
    ) -> impl Iterator<Item = &'a mut T> {
        self.stuck.retain(|_, answers| matches!(answers.try_recv(), Err(TryRecvError::Empty)));
        while let Err(culprit) = self.attempt(items, work.clone()) {
            self.stuck.extend(self.helper.take().map(|(_, answers)| (culprit, answers)));
        }
        items.iter_mut().enumerate().filter(|(at, _)| self.stuck.contains_key(at)).map(|(_, item)| item)
    }

    /// Fails with the place of the item on which the helper is stuck.
    fn attempt(&mut self, items: &mut [T], work: impl Fn(&mut T) + Send + 'static) -> Result<(), usize> {
        let mut open: Vec<_> =
            items.iter().cloned().enumerate().filter(|(at, _)| !self.stuck.contains_key(at)).collect();
        let Some(mut seen) = open.first().map(|(at, _)| *at) else { return Ok(()) };
        let (jobs, answers) = self.helper.get_or_insert_with(|| {
            let ((jobs, inbox), (outbox, answers)) = (mpsc::channel::<Job<T>>(), mpsc::channel());
            thread::spawn(move || inbox.into_iter().try_for_each(|job| outbox.send(job())));
            (jobs, answers)
        });
        let current = Arc::new(AtomicUsize::new(seen));
        let its = current.clone();
        let _ = jobs.send(Box::new(move || {
            for (at, item) in &mut open {
                its.store(*at, Relaxed);
                work(item);
            }
            open
        }));
        loop {
            match answers.recv_timeout(CALL_TIMEOUT) {
                Ok(done) => {
                    for (at, item) in done {
                        items[at] = item;
                    }
                    break Ok(());
                }
                Err(RecvTimeoutError::Timeout) if current.load(Relaxed) != seen => seen = current.load(Relaxed),
                Err(_) => break Err(current.load(Relaxed)),
            }
        }
    }
}
