package api

import (
	"io"

	"golang.org/x/sync/semaphore"
)

// freeBodyBytes of each request are not counted, so that large ones cannot keep ordinary ones out.
const freeBodyBytes = 1 << 20

// heldBody counts what a request keeps in memory against a budget for all of them, as any number may be waiting.
type heldBody struct {
	budget     *semaphore.Weighted
	read, held int64
}

func (h *heldBody) reader(source io.Reader) io.Reader {
	before := h.read
	return &cappedReader{Reader: source, check: func(read int64) error {
		h.read = before + read
		if more := h.read - freeBodyBytes - h.held; more > 0 {
			if !h.budget.TryAcquire(more) {
				return conflict(codeBusy, "large requests in progress hold twice max_request_bytes")
			}
			h.held += more
		}
		return nil
	}}
}

func (h *heldBody) release() { h.budget.Release(h.held) }
