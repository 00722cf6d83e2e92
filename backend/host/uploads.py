"""A tiny kernel that writes the tables of list parameters to the GPU. The tables' words are passed as its parameters.

The driver copies parameters at the call, and into a graph that is being captured. So, unlike a memcpy, this never
waits, and needs no host memory to outlive the call. The kernel takes a destination, a count of words, and the words.
"""

from ...ir.lists import WORD_BYTES
from ...ir.plans import Binary

UPLOAD_WORDS = 508
"""The most words that one upload carries. Every driver takes 4 KB of parameters."""

_PTX = f"""\
.version 7.0
.target sm_75
.address_size 64

.visible .entry teenyc_upload(
    .param .u64 destination, .param .u64 count, .param .align 8 .b8 words[{UPLOAD_WORDS * WORD_BYTES}])
{{
    .reg .pred %is_spare;
    .reg .u32 %thread;
    .reg .u64 %index, %count, %from, %to, %word;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %index, %thread;
    ld.param.u64 %count, [count];
    setp.ge.u64 %is_spare, %index, %count;
    @%is_spare ret;
    mov.u64 %from, words;
    mad.lo.u64 %from, %index, {WORD_BYTES}, %from;
    ld.param.u64 %word, [%from];
    ld.param.u64 %to, [destination];
    mad.lo.u64 %to, %index, {WORD_BYTES}, %to;
    st.global.u64 [%to], %word;
    ret;
}}
"""
UPLOADER = Binary(_PTX.encode(), "teenyc_upload", 512, 0, 0, (), 0, 0)
