//! Doubly linked lists of records, changed through the journal.

use super::{Link, Locked, Record};

/// A record's place in one list.
#[repr(C)]
pub struct Node<T> {
    pub(super) previous: Link<T>,
    next: Link<T>,
}

#[repr(transparent)]
pub struct List<T>(Link<T>);

// SAFETY: it consists of links.
unsafe impl<T: 'static> Record for Node<T> {}
// SAFETY: it is a link.
unsafe impl<T: 'static> Record for List<T> {}

impl<T: Record> List<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.0.is_set()
    }

    #[inline]
    pub fn first(&self, arena: &Locked) -> Option<&'static T> {
        arena.follow(&self.0)
    }

    /// The item last returned may be removed meanwhile.
    #[inline]
    pub fn iter<'a>(
        &self,
        arena: &'a Locked,
        node: impl Fn(&T) -> &Node<T> + 'a,
    ) -> impl Iterator<Item = &'static T> + 'a {
        std::iter::successors(self.first(arena), move |item| {
            arena.follow(&node(item).next)
        })
    }

    #[inline]
    pub fn push(&self, arena: &Locked, item: &T, node: impl Fn(&T) -> &Node<T>) {
        let first = self.first(arena);
        arena.link(&node(item).previous, None);
        arena.link(&node(item).next, first);
        if let Some(first) = first {
            arena.link(&node(first).previous, Some(item));
        }
        arena.link(&self.0, Some(item));
    }

    #[inline]
    pub fn remove(&self, arena: &Locked, item: &T, node: impl Fn(&T) -> &Node<T>) {
        let (previous, next) = (
            arena.follow(&node(item).previous),
            arena.follow(&node(item).next),
        );
        arena.link(
            previous.map_or(&self.0, |previous| &node(previous).next),
            next,
        );
        if let Some(next) = next {
            arena.link(&node(next).previous, previous);
        }
    }
}
