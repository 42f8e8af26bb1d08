//! Splits text into lines, for text files and for the output of `pipe`. A line ends with LF, CRLF or CR.

use crate::batch::{OperatorResult, ReusingEmitter};
use wide::u8x16;

/// The maximum line length. Without it, a file with no line terminators would be read into memory entirely.
pub(crate) const MAX_LINE_BYTES: usize = 1 << 30;
const BLOCK_BYTES: usize = u64::BITS as usize;

#[inline]
pub(crate) fn skip_line_terminator(bytes: &[u8], index: usize) -> usize {
    if bytes[index..].starts_with(b"\r\n") { index + 2 } else { index + 1 }
}

/// Returns a mask with a bit for each CR or LF in `block`. A separate search for each line would cost more than copying
/// a short line.
#[inline]
fn find_line_terminators(block: &[u8; BLOCK_BYTES]) -> u64 {
    block.as_chunks().0.iter().rev().fold(0, |terminator_mask, bytes| {
        let bytes = u8x16::from_array(*bytes);
        terminator_mask << 16
            | u64::from((bytes.simd_eq(u8x16::splat(b'\n')) | bytes.simd_eq(u8x16::splat(b'\r'))).to_bitmask())
    })
}

/// Calls `visit` with the byte offset and the contents of each line of `text`, without its terminator.
#[inline]
pub(crate) fn for_each_line(text: &str, mut visit: impl FnMut(usize, &str) -> OperatorResult) -> OperatorResult {
    let (mut start, (blocks, rest)) = (0, text.as_bytes().as_chunks::<BLOCK_BYTES>());
    let mut last_block = [0; BLOCK_BYTES];
    last_block[..rest.len()].copy_from_slice(rest);
    for (block_index, block) in blocks.iter().chain([&last_block]).enumerate() {
        let mut terminator_mask = find_line_terminators(block);
        while terminator_mask != 0 {
            let end = block_index * BLOCK_BYTES + terminator_mask.trailing_zeros() as usize;
            terminator_mask &= terminator_mask - 1;
            if end >= start {
                visit(start, &text[start..end])?;
                start = skip_line_terminator(text.as_bytes(), end);
            }
        }
    }
    if start < text.len() { visit(start, &text[start..]) } else { Ok(()) }
}

pub(crate) fn push_lines(text: &str, emitter: &mut ReusingEmitter<String>) -> OperatorResult {
    // `clone_into` would copy each line in two steps.
    let overwrite = |reused_line: &mut String, line: &str| {
        reused_line.clear();
        reused_line.push_str(line);
    };
    for_each_line(text, |_, line| emitter.push(|reused_line| overwrite(reused_line, line), || line.into()))?;
    emitter.flush()
}
