package runner

import (
	"fmt"
	"io"
	"strings"
	"unicode/utf8"
)

// capture keeps the first and the last half of a stream that may be too long, and passes all of it on.
type capture struct {
	limit int
	also  io.Writer
	head  strings.Builder
	tail  []byte
	total int64
}

func (c *capture) Write(p []byte) (int, error) {
	if c.also != nil {
		_, _ = c.also.Write(p) // one that fails is its front door's to notice
	}
	c.total += int64(len(p))
	n := min(len(p), c.limit/2-c.head.Len())
	c.head.Grow(n) // doubles, where append would copy a long stream five times over
	c.head.Write(p[:n])
	c.tail = append(c.tail, p[n:]...)
	// Trimming only now and then keeps the copying linear.
	if keep := c.limit - c.head.Len(); len(c.tail) > 4*keep {
		c.tail = c.tail[:copy(c.tail, c.tail[len(c.tail)-keep:])]
	}
	return len(p), nil
}

// text returns what was kept, and whether that is not all. It cuts between characters.
func (c *capture) text() (string, bool) {
	if c.total <= int64(c.limit) {
		return c.head.String() + string(c.tail), false
	}
	head, tail := c.head.String(), c.tail[len(c.tail)-(c.limit-c.head.Len()):]
	for back := 1; back < utf8.UTFMax && back <= len(head); back++ {
		if rest := head[len(head)-back:]; utf8.RuneStart(rest[0]) {
			if !utf8.FullRuneInString(rest) {
				head = head[:len(head)-back]
			}
			break
		}
	}
	for skipped := 1; skipped < utf8.UTFMax && len(tail) > 0 && !utf8.RuneStart(tail[0]); skipped++ {
		tail = tail[1:]
	}
	return fmt.Sprintf("%s\n…(%d bytes truncated)…\n%s", head, c.total-int64(len(head)+len(tail)), tail), true
}
