//! The canonical encoding of a request's head: its records, ordered by section.
//!
//! Redis keys are hashes of the sections and of the table of common names, so builds whose encodings
//! differ do not share calls.

use super::{
    coverage::Section,
    record::{Record, decode_name, list_records, take_record, write_record},
};

/// A copy, which keeps no buffer of the request alive.
pub(in crate::http) struct EncodedHead {
    pub(super) records: Vec<u8>,
    /// The start of each section in `records`, and the end of the last.
    offsets: [u32; Section::ALL.len() + 1],
}

impl EncodedHead {
    /// The records of the sections from `first` to `last`.
    #[inline]
    pub(in crate::http) fn get_sections(&self, first: Section, last: Section) -> &[u8] {
        &self.records
            [self.offsets[first as usize] as usize..self.offsets[last as usize + 1] as usize]
    }

    #[inline]
    pub(in crate::http) fn get_section(&self, section: Section) -> &[u8] {
        self.get_sections(section, section)
    }

    pub(in crate::http) fn get_records(
        &self,
        first: Section,
        last: Section,
    ) -> impl Iterator<Item = Record<'_>> {
        list_records(self.get_sections(first, last))
    }

    /// Removes the records of [`Section::Conditions`] whose names `is_removed` selects.
    pub(super) fn remove_conditions(&mut self, is_removed: impl Fn(&[u8]) -> bool) {
        let mut head = Self::with_capacity(self.records.len());
        for section in Section::ALL {
            let mut records = self.get_section(section);
            while let Some(record) = take_record(&mut records) {
                if section != Section::Conditions || !is_removed(decode_name(record.0)) {
                    write_record(&mut head.records, record);
                }
            }
            head.end_section(section);
        }
        *self = head;
    }

    /// An empty head. Each section must then be written and ended, in order.
    #[inline]
    pub(super) fn with_capacity(capacity: usize) -> Self {
        Self { records: Vec::with_capacity(capacity), offsets: Default::default() }
    }

    #[inline]
    pub(super) fn end_section(&mut self, section: Section) {
        self.offsets[section as usize + 1] = self.records.len() as u32;
    }
}
