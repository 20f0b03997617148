//! An arena's allocator: blocks of one size to a page, and whole pages for large records.

use super::pages::{FreeBlock, Page};
use super::zone::UNIT;
use super::{List, Locked, Long, PAGE, Record};
use crate::record;

/// Up to this size, each multiple of [`UNIT`] is a size of block. Above it, there is one size for each
/// number of blocks that fit in a page.
const FINE: usize = 512;
const CLASSES: usize = FINE / UNIT + PAGE / FINE;

record! {
    pub(super) struct Heap {
        pages: Long,
        /// Bytes in the blocks that are in use.
        pub(super) used: Long,
        pub(super) with_room: [List<Page>; CLASSES],
    }
}

impl Heap {
    pub(super) fn size(&self) -> u64 {
        self.pages.get() * PAGE as u64
    }
}

/// There is no room for a record of that size.
#[derive(Debug)]
pub struct Exhausted;

/// How much memory a record of `size` bytes really takes.
#[inline]
pub fn block_size(size: usize) -> usize {
    let size = size.next_multiple_of(UNIT);
    match size {
        ..=FINE => size,
        _ if size <= PAGE / 2 => PAGE / (PAGE / size) / UNIT * UNIT,
        _ => size.next_multiple_of(PAGE),
    }
}

#[inline]
fn is_full(page: &Page, block: usize) -> bool {
    (page.used.get() as usize + 1) * block > PAGE
}

impl Locked {
    #[inline]
    pub(super) fn pages_with_room(&self, block: usize) -> &'static List<Page> {
        let class = if block <= FINE {
            block / UNIT - 1
        } else {
            FINE / UNIT + PAGE / block
        };
        &self.arena.heap.with_room[class]
    }

    /// A zeroed record, followed by the bytes of `trailer`.
    #[inline]
    pub fn alloc<T: Record>(&self, trailer: &[&[u8]]) -> Result<&'static T, Exhausted> {
        assert!(
            !self.has_freed.get(),
            "a rollback could not restore a block that was reused"
        );
        let block =
            block_size(size_of::<T>() + trailer.iter().map(|part| part.len()).sum::<usize>());
        let start = if block < PAGE {
            self.take_block(block)?
        } else {
            self.pages.offset(self.take_pages(block / PAGE)?)
        };
        self.add(&self.arena.heap.used, block as i64);
        // SAFETY: nothing links to the block yet, it is large enough, and `trailer` is not in it.
        unsafe {
            self.zone.zero(start, size_of::<T>());
            let mut offset = start + size_of::<T>();
            for part in trailer.iter().filter(|part| !part.is_empty()) {
                self.zone.write(offset, part);
                offset += part.len();
            }
        }
        Ok(self.zone.at(start))
    }

    /// If a record's page is partly empty, copies the record into the page that is being filled. The
    /// caller then links to the copy and frees the record, and so in the end the page.
    pub fn copy_if_sparse<T: Record>(&self, record: &T, trailer_len: usize) -> Option<&'static T> {
        let (offset, len) = (self.zone.offset(record), size_of::<T>() + trailer_len);
        let (page, block) = (
            self.pages.description(self.pages.containing(offset)),
            block_size(len),
        );
        if block >= PAGE
            || page.used.get() as usize * 4 > PAGE / block * 3
            || std::ptr::eq(page, self.pages_with_room(block).first(self)?)
        {
            return None;
        }
        let copy = self.alloc::<T>(&[self.trailer(record, trailer_len)]).ok()?;
        // SAFETY: nothing links to the copy yet, and the record is written only under this lock.
        unsafe {
            let fields = self.zone.bytes(offset, size_of::<T>());
            self.zone.write(self.zone.offset(copy), fields);
        }
        Some(copy)
    }

    /// The `len` bytes that a record of this arena was allocated with.
    #[inline]
    pub fn trailer<T: Record>(&self, record: &T, len: usize) -> &[u8] {
        // SAFETY: a trailer is written only by `alloc`. Callers do not free the record while they
        // read it, and nobody else can while the arena is locked.
        unsafe {
            self.zone
                .bytes(self.zone.offset(record) + size_of::<T>(), len)
        }
    }

    /// Frees a record whose trailer has `len` bytes. Commit before allocating again.
    pub fn free<T: Record>(&self, record: &T, len: usize) {
        self.has_freed.set(true);
        let (offset, block) = (self.zone.offset(record), block_size(size_of::<T>() + len));
        let index = self.pages.containing(offset);
        let page = self.pages.description(index);
        self.add(&self.arena.heap.used, -(block as i64));
        if block >= PAGE {
            return self.return_pages(index);
        }
        let was_full = is_full(page, block);
        if page.used.get() == 1 {
            self.pages_with_room(block)
                .remove(self, page, |page| &page.siblings);
            return self.return_pages(index);
        }
        let freed = self.zone.at::<FreeBlock>(offset);
        self.link(&freed.next, self.follow(&page.free));
        self.link(&page.free, Some(freed));
        self.bump(&page.used, -1);
        if was_full {
            self.pages_with_room(block)
                .push(self, page, |page| &page.siblings);
        }
    }

    #[inline]
    fn take_block(&self, block: usize) -> Result<usize, Exhausted> {
        let list = self.pages_with_room(block);
        let page = match list.first(self) {
            Some(page) => page,
            None => {
                let page = self.pages.description(self.take_pages(1)?);
                page.used.init(0);
                page.carved.init(0);
                self.init_link(&page.free, None);
                list.push(self, page, |page| &page.siblings);
                page
            }
        };
        let offset = if let Some(free) = self.follow(&page.free) {
            self.link(&page.free, self.follow(&free.next));
            self.save(&free.next.0);
            self.zone.offset(free)
        } else {
            let carved = page.carved.get();
            self.set(&page.carved, carved + 1);
            self.pages.offset(self.pages.index(page)) + carved as usize * block
        };
        self.bump(&page.used, 1);
        if is_full(page, block) {
            list.remove(self, page, |page| &page.siblings);
        }
        Ok(offset)
    }

    fn take_pages(&self, count: usize) -> Result<u32, Exhausted> {
        let count = u32::try_from(count).map_err(|_| Exhausted)?;
        let first = self.pages.claim(count, self.id()).ok_or(Exhausted)?;
        self.loose.borrow_mut().push(first..first + count);
        self.set(&self.pages.description(first).span, count);
        self.add(&self.arena.heap.pages, count.into());
        Ok(first)
    }

    fn return_pages(&self, first: u32) {
        let span = &self.pages.description(first).span;
        let run = first..first + span.get();
        self.add(&self.arena.heap.pages, -i64::from(span.get()));
        self.set(span, 0);
        let mut loose = self.loose.borrow_mut();
        // A page that this transaction both took and emptied is listed already. It must not be released
        // twice, as another arena may take it in between.
        if !loose.contains(&run) {
            loose.push(run);
        }
    }
}
