//! Puts notifications into as few transactions as keep every one of them.

use std::collections::HashSet;
use std::ops::Range;

use super::control::NEXT_STEP;

/// A transaction takes no more payloads once it has this many bytes.
const FULL: usize = 128 << 10;

/// All that one request sends.
pub struct Outgoing {
    pub name: String,
    /// Empty if the control message is all.
    pub payloads: Vec<String>,
    /// For the control channel. It goes just before the last payload.
    pub control: String,
    /// Whether [`NEXT_STEP`] has to come before it in its transaction.
    pub is_noted: bool,
}

impl Outgoing {
    /// A control message by itself.
    pub fn control(control: String) -> Self {
        Self {
            name: String::new(),
            payloads: Vec::new(),
            control,
            is_noted: false,
        }
    }

    pub fn bytes(&self) -> usize {
        self.control.len() + self.payloads.iter().map(String::len).sum::<usize>()
    }

    pub fn is_segmented(&self) -> bool {
        self.payloads.len() > 1
    }
}

#[derive(Default)]
pub struct Transaction<'a> {
    /// Names and payloads.
    pub notifications: Vec<(&'a str, &'a str)>,
    /// The indices of the requests that end in it.
    pub completes: Range<usize>,
}

/// Keeps the order. PostgreSQL delivers equal notifications of one transaction once, so those are
/// kept apart. One whose text is not `is_safe` may be refused, so it is kept from all others.
pub fn pack<'a>(
    requests: impl Iterator<Item = &'a Outgoing>,
    control_channel: &'a str,
    is_safe: impl Fn(&str) -> bool,
) -> Vec<Transaction<'a>> {
    let (mut transactions, mut seen, mut bytes) = (Vec::new(), HashSet::new(), FULL);
    for (
        index,
        Outgoing {
            name,
            payloads,
            control,
            is_noted,
        },
    ) in requests.enumerate()
    {
        let steps = payloads.len().max(1);
        for step in 0..steps {
            let notification = payloads
                .get(step)
                .map(|payload| (name.as_str(), payload.as_str()));
            let is_alone =
                notification.is_some_and(|(name, payload)| !is_safe(name) || !is_safe(payload));
            if bytes >= FULL || is_alone || notification.is_some_and(|it| seen.contains(&it)) {
                let (notifications, completes) = (Vec::new(), index..index);
                transactions.push(Transaction {
                    notifications,
                    completes,
                });
                seen.clear();
                bytes = 0;
            }
            let transaction = transactions
                .last_mut()
                .expect("the first step has made one");
            if step + 1 == steps {
                let marker = (control_channel, NEXT_STEP);
                if *is_noted && seen.insert(marker) {
                    transaction.notifications.push(marker);
                }
                transaction.notifications.push((control_channel, control));
                transaction.completes.end = index + 1;
                bytes += control.len();
            }
            transaction.notifications.extend(notification);
            seen.extend(notification);
            bytes += if is_alone {
                FULL
            } else {
                notification.map_or(0, |it| it.1.len())
            };
        }
    }
    transactions
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes `name payload…` for each request, and shows the control messages as their indices.
    /// Messages of the channel `k` are noted, and their marker is shown as `|`.
    fn packed(requests: &[&str]) -> Vec<(String, Range<usize>)> {
        let request = |(index, text): (usize, &&str)| {
            let mut words = text.split(' ').map(String::from);
            Outgoing {
                name: words.next().unwrap(),
                payloads: words.collect(),
                control: index.to_string(),
                is_noted: text.starts_with('k'),
            }
        };
        let requests: Vec<_> = requests.iter().enumerate().map(request).collect();
        let show = |it: Transaction| {
            let text: String = it.notifications.iter().map(|it| it.1).collect();
            (text.replace(NEXT_STEP, "|"), it.completes)
        };
        pack(requests.iter(), "#", str::is_ascii)
            .into_iter()
            .map(show)
            .collect()
    }

    #[test]
    fn only_equal_payloads_of_one_channel_are_kept_apart() {
        let expected = [("0x1y2x3".into(), 0..4), ("4x5y".into(), 4..6)];
        assert_eq!(packed(&["a x", "a y", "b x", "a", "a x", "a y"]), expected);
    }

    #[test]
    fn a_control_message_goes_with_the_last_segment() {
        let expected = [("xy".into(), 0..0), ("y0z".into(), 0..1)];
        assert_eq!(packed(&["a x y y z"]), expected);
    }

    #[test]
    fn each_transaction_has_a_marker_before_its_first_noted_message() {
        let expected = [("0x|1x2y".into(), 0..3), ("x|3z".into(), 3..4)];
        assert_eq!(packed(&["a x", "k x", "k y", "k x z"]), expected);
    }

    #[test]
    fn what_may_be_refused_goes_alone() {
        let expected = [
            ("0x".into(), 0..1),
            ("1é".into(), 1..2),
            ("2y".into(), 2..3),
        ];
        assert_eq!(packed(&["a x", "a é", "a y"]), expected);
    }
}
