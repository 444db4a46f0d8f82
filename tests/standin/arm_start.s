// A whole program around generated kernels, with no C library. Its standard input is the file of
// the tensors. `calls` lists a kernel, a begin and an end for each call, and ends with a zero.

	.text
	.globl	_start
_start:
	mov	x0, #0			// mmap(anywhere, size_bytes, read | write, shared, stdin, 0)
	ldr	x1, =size_bytes
	mov	x2, #3
	mov	x3, #1
	mov	x4, #0
	mov	x5, #0
	mov	x8, #222
	svc	#0
	mov	x19, x0
	ldr	x20, =calls
1:	ldr	x9, [x20], #8
	cbz	x9, 2f
	mov	x0, x19
	ldp	x1, x2, [x20], #16
	blr	x9
	b	1b
2:	mov	x0, #0			// exit(0)
	mov	x8, #93
	svc	#0
	.ltorg

memcpy:					// LLVM turns some copying loops into this call
	cbz	x2, 1f
	sub	x2, x2, #1
	ldrb	w3, [x1, x2]
	strb	w3, [x0, x2]
	b	memcpy
1:	ret
