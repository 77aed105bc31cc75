//! Encodes a request's head in its canonical form.

use std::{iter, time::Duration};

use http::HeaderName;

use super::{
    coverage::{KeyCoverage, Section},
    head::EncodedHead,
    inputs::{Input, Inputs},
    normalize::Format,
    record::{encode_name, write_record, write_record_with, write_short_record},
    request_head::{PseudoHeader, PseudoHeaders},
};
use crate::http::header::{
    Line,
    classify::{HeaderClass, classify_header},
    common::{COMMON_NAMES, CommonHeader, CommonHeaderSet},
    parse::contains_byte,
};

pub(in crate::http) const AUTHORITY: &str = ":authority";
pub(in crate::http) const PATH: &str = ":path";
pub(in crate::http) const ORIGINAL_PATH: &str = ":original-path";
pub(in crate::http) const QUERY: &str = ":query";
pub(in crate::http) const PEER_ADDRESS: &str = ":peer-address";
pub(in crate::http) const CERTIFICATE: &str = ":certificate";

/// A `Cookie` line as it was sent, if the canonical one omits some cookies. Redaction reads it.
pub(super) const UNFILTERED_COOKIE: &str = ":cookie";

/// Enough for the names and lengths of the records.
const EXTRA_CAPACITY: usize = 112;

/// A layer's [`KeyCoverage`], and what it says of each common header.
pub(super) struct HeadEncoder {
    pub(super) coverage: KeyCoverage,
    headers_by_section: [CommonHeaderSet; Section::ALL.len()],
    formats: [Format; CommonHeader::COUNT],
}

impl HeadEncoder {
    pub(super) fn new(coverage: KeyCoverage) -> Self {
        let mut headers_by_section = [CommonHeaderSet::default(); _];
        let formats = std::array::from_fn(|index| {
            let name = HeaderName::from_static(COMMON_NAMES[index]);
            let class = classify_header(&name);
            debug_assert!(
                !matches!(class, HeaderClass::Deadline | HeaderClass::Forwarded),
                "only `add_uncommon_header` can parse `{name}`"
            );
            headers_by_section[coverage.get_section(&name, class) as usize]
                .insert(CommonHeader(index as u8));
            Format::for_header(&name, class, &coverage)
        });
        Self { coverage, headers_by_section, formats }
    }

    /// Whether no part of the header `name` is compared, unless a response's `Vary` lists it.
    pub(super) fn ignores_header(&self, name: &HeaderName) -> bool {
        let class = classify_header(name);
        // The parts of `Forwarded` belong to two sections.
        class != HeaderClass::Forwarded
            && matches!(self.coverage.get_section(name, class), Section::Ignored | Section::Covered)
    }

    /// Returns the encoded head and the request's shortest timeout.
    ///
    /// # Errors
    ///
    /// If `check_size` rejects the number of bytes in the headers and certificates. It must reject 64 KiB.
    #[inline(never)]
    pub(super) fn encode_head<'a, Lines: Iterator<Item = Line<'a>>, E>(
        &self,
        pseudo_headers: &PseudoHeaders<'a>,
        list_lines: impl Fn() -> Lines,
        check_size: impl FnOnce(usize) -> Result<(), E>,
    ) -> Result<(EncodedHead, Option<Duration>), E> {
        let mut inputs = Inputs::default();
        inputs.add_headers(list_lines(), &self.coverage);
        let certificates_size = pseudo_headers.get_bytes(PseudoHeader::Certificates).len();
        check_size(inputs.header_size + certificates_size)?;
        self.add_pseudo_headers(pseudo_headers, &mut inputs);
        let list_values = |header: CommonHeader| {
            list_lines().filter(move |(name, _)| *name == header.get_name()).map(|(_, value)| value)
        };
        if self.formats[CommonHeader::COOKIE.get_index()] == Format::Cookies {
            for line in list_values(CommonHeader::COOKIE) {
                inputs.add_input(Section::Ignored, UNFILTERED_COOKIE, line, Format::Verbatim);
            }
        }
        inputs.sort_uncommon_inputs();
        let authority =
            take_authority(pseudo_headers, list_values(CommonHeader::HOST), &mut inputs);
        // The usual value names no header, so it encodes as nothing.
        if get_single_line(&inputs, CommonHeader::CONNECTION) == Some(b"keep-alive") {
            inputs.common_headers.remove(CommonHeader::CONNECTION);
        }

        let pseudo_headers_size: usize =
            pseudo_headers.0.iter().flatten().map(|value| value.len()).sum();
        let mut head =
            EncodedHead::with_capacity(inputs.header_size + pseudo_headers_size + EXTRA_CAPACITY);
        self.write_target(&mut head.records, pseudo_headers, authority);
        let mut uncommon_inputs = &inputs.uncommon_inputs[..];
        for section in Section::ALL {
            let buffer = &mut head.records;
            for header in
                inputs.common_headers.get_intersection(self.headers_by_section[section as usize])
            {
                let (format, name) = (self.formats[header.get_index()], encode_name(header));
                match get_single_line(&inputs, header) {
                    Some(line) if format == Format::Verbatim => {
                        write_short_record(buffer, name, line.trim_ascii())
                    }
                    Some(line) => self.write_lines(buffer, &[name], format, iter::once(line)),
                    None => self.write_lines(buffer, &[name], format, list_values(header)),
                }
            }
            while uncommon_inputs.first().is_some_and(|input| input.section == section) {
                uncommon_inputs = self.write_first_input(buffer, uncommon_inputs);
            }
            head.end_section(section);
        }
        Ok((head, inputs.timeout))
    }

    /// Adds the pseudo-headers that are outside [`Section::Target`].
    fn add_pseudo_headers<'a>(&self, pseudo_headers: &PseudoHeaders<'a>, inputs: &mut Inputs<'a>) {
        let coverage = &self.coverage;
        for (name, pseudo_header) in
            [(PEER_ADDRESS, PseudoHeader::PeerAddress), (CERTIFICATE, PseudoHeader::Certificates)]
        {
            if let Some(value) = pseudo_headers.get_value(pseudo_header) {
                inputs.add_input(coverage.get_client_section(), name, value, Format::Binary);
            }
        }
        let (path, original_path) = (
            pseudo_headers.get_bytes(PseudoHeader::Path),
            pseudo_headers.get_value(PseudoHeader::OriginalPath),
        );
        if coverage.uri {
            for (name, path) in [(PATH, path), (ORIGINAL_PATH, original_path.unwrap_or(path))] {
                inputs.add_input(Section::Covered, name, path, Format::Binary);
            }
            return;
        }
        let format =
            if coverage.ignored_query_params.is_empty() { Format::Binary } else { Format::Query };
        let (query, original_query) = (
            pseudo_headers.get_value(PseudoHeader::Query),
            pseudo_headers.get_value(PseudoHeader::OriginalQuery),
        );
        if let Some(query) = query {
            inputs.add_input(Section::Required, QUERY, query, format);
        }
        if original_path.is_some() && original_query != query {
            inputs.add_input(
                Section::Required,
                ":original-query",
                original_query.unwrap_or(b"#"),
                format,
            );
        }
    }

    #[inline]
    fn write_target(
        &self,
        buffer: &mut Vec<u8>,
        pseudo_headers: &PseudoHeaders<'_>,
        authority: Option<&[u8]>,
    ) {
        let scheme =
            pseudo_headers.get_value(PseudoHeader::Scheme).filter(|&scheme| scheme != b"http");
        write_record(
            buffer,
            (pseudo_headers.get_bytes(PseudoHeader::Method), scheme.unwrap_or_default()),
        );
        if let Some(authority) = authority {
            write_record_with(buffer, AUTHORITY.as_bytes(), |buffer| {
                buffer.extend_from_slice(authority);
                // The host is case-insensitive, but a password before it is not.
                if contains_byte(authority, |byte| byte.is_ascii_uppercase()) {
                    let length = authority.iter().rev().take_while(|&&byte| byte != b'@').count();
                    let host_start = buffer.len() - length;
                    buffer[host_start..].make_ascii_lowercase();
                }
                true
            });
        }
        let (path, original_path) = (
            pseudo_headers.get_bytes(PseudoHeader::Path),
            pseudo_headers.get_value(PseudoHeader::OriginalPath),
        );
        if self.coverage.uri {
            // The key function cannot see the prefix that `nest` has stripped, so that still counts.
            let prefix =
                original_path.map(|original| original.strip_suffix(path).unwrap_or(original));
            write_record(buffer, (b":prefix", prefix.unwrap_or_default()));
        } else {
            write_record(buffer, (PATH.as_bytes(), path));
            if let Some(original_path) = original_path.filter(|&original| original != path) {
                write_record(buffer, (ORIGINAL_PATH.as_bytes(), original_path));
            }
        }
    }

    /// Writes the first of `inputs` with any further lines of its list. Returns the rest.
    fn write_first_input<'b>(
        &self,
        buffer: &mut Vec<u8>,
        inputs: &'b [Input<'b>],
    ) -> &'b [Input<'b>] {
        let Input { name, value, format, .. } = inputs[0];
        if format == Format::Verbatim {
            write_record(buffer, (name.as_bytes(), value.trim_ascii()));
            return &inputs[1..];
        }
        let line_count = 1 + inputs[1..].iter().take_while(|input| input.name == name).count();
        let (lines, rest) = inputs.split_at(line_count);
        self.write_lines(buffer, name.as_bytes(), format, lines.iter().map(|input| input.value));
        rest
    }

    #[inline(never)]
    fn write_lines<'b>(
        &self,
        buffer: &mut Vec<u8>,
        name: &[u8],
        format: Format,
        lines: impl Iterator<Item = &'b [u8]>,
    ) {
        match format {
            Format::Verbatim => {
                lines.for_each(|line| write_record(buffer, (name, line.trim_ascii())))
            }
            Format::Binary => lines.for_each(|line| write_record(buffer, (name, line))),
            _ => write_record_with(buffer, name, |buffer| {
                format.write_list(lines, &self.coverage, buffer)
            }),
        }
    }
}

/// HTTP/1 sends `Host`, HTTP/2 an absolute URI, and some clients send both. `Host` remains an
/// input only if they disagree.
#[inline]
fn take_authority<'a>(
    pseudo_headers: &PseudoHeaders<'a>,
    mut hosts: impl Iterator<Item = &'a [u8]>,
    inputs: &mut Inputs<'a>,
) -> Option<&'a [u8]> {
    let uri_authority = pseudo_headers.get_value(PseudoHeader::Authority);
    if !inputs.common_headers.contains(CommonHeader::HOST) {
        return uri_authority;
    }
    let authority = uri_authority.unwrap_or(inputs.common_values[CommonHeader::HOST.get_index()]);
    let is_redundant = match get_single_line(inputs, CommonHeader::HOST) {
        Some(host) => uri_authority.is_none() || host.eq_ignore_ascii_case(authority),
        None => hosts.all(|host| host.eq_ignore_ascii_case(authority)),
    };
    if is_redundant {
        inputs.common_headers.remove(CommonHeader::HOST);
    }
    Some(authority)
}

/// The value of `header`, unless it has several lines.
#[inline]
fn get_single_line<'a>(inputs: &Inputs<'a>, header: CommonHeader) -> Option<&'a [u8]> {
    (!inputs.repeated_headers.contains(header)).then(|| inputs.common_values[header.get_index()])
}
