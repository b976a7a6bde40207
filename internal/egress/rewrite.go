package egress

import (
	"bytes"
	"errors"
	"io"
	"net/url"
	"strings"
)

// maxOrigin bounds "scheme://user:password@host:port"; a password can be a long token.
const maxOrigin = 8 << 10

// rewriteLinks appends text to dst, with m's own origin replaced by its front's.
// Unless text is final, it stops before an origin that may go on, and returns the rest.
func (m *mirror) rewriteLinks(dst, text []byte, final bool) (out, rest []byte) {
	const scheme = "http"
	for {
		i := bytes.Index(text, []byte(scheme))
		if i < 0 {
			end := len(text)
			if !final {
				end = max(0, end-len(scheme)+1)
			}
			return append(dst, text[:end]...), text[end:]
		}
		dst, text = append(dst, text[:i]...), text[i:]
		if !final && len(text) < maxOrigin {
			return dst, text
		}
		n := originLength(text[:min(len(text), maxOrigin)])
		if n > 0 && m.isOwnOrigin(string(text[:n])) {
			dst = append(dst, "http://"+m.frontName()...)
		} else {
			n = len(scheme)
			dst = append(dst, scheme...)
		}
		text = text[n:]
	}
}

// originLength measures the origin that text starts with, if any. JSON may escape slashes.
func originLength(text []byte) int {
	for _, start := range []string{`https://`, `http://`, `https:\/\/`, `http:\/\/`} {
		if authority, ok := bytes.CutPrefix(text, []byte(start)); ok {
			if end := bytes.IndexAny(authority, "/\\?#\"'<> \t\r\n"); end >= 0 {
				return len(start) + end
			}
			return len(text)
		}
	}
	return 0
}

func (m *mirror) isOwnOrigin(origin string) bool {
	u, err := url.Parse(strings.ReplaceAll(origin, `\/`, "/"))
	return err == nil && m.isSelf(u)
}

// A linkRewriter rewrites a page as it streams: npm's can be tens of megabytes.
type linkRewriter struct {
	mirror  *mirror
	page    io.Reader
	pending []byte // read, not yet rewritten
	ready   bytes.Buffer
	err     error
}

func (r *linkRewriter) Read(p []byte) (int, error) {
	for r.ready.Len() == 0 {
		if r.err != nil {
			return 0, r.err
		}
		var n int
		n, r.err = r.page.Read(p)
		out, rest := r.mirror.rewriteLinks(r.ready.AvailableBuffer(), append(r.pending, p[:n]...), errors.Is(r.err, io.EOF))
		r.ready.Write(out)
		r.pending = append(r.pending[:0], rest...)
	}
	return r.ready.Read(p)
}
