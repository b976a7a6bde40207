package poller

import (
	"bytes"
	"io"
	"strings"
	"sync"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

const masked = "***"

// secret is a text to hide, prepared for a Knuth-Morris-Pratt search: that takes linear time whatever
// a task prints, and always knows how much of the output might be the start of the text.
type secret struct {
	text string
	// fallback[i] is the length of the longest proper prefix of text[:i+1] that is also its suffix.
	fallback []int
}

type secrets []secret

func secretsOf(variables []protocol.Variable) (all secrets) {
	for _, v := range variables {
		// A value read from a file ends in a line break, which programs tend to strip.
		if text := strings.TrimSpace(v.Value); v.Secret && text != "" {
			s := secret{text, make([]int, len(text))}
			for i := 1; i < len(text); i++ {
				s.fallback[i] = s.advance(s.fallback[i-1], text[i])
			}
			all = append(all, s)
		}
	}
	return all
}

// advance returns how much of the text has matched after b, given how much had before it.
func (s *secret) advance(matched int, b byte) int {
	for matched > 0 && s.text[matched] != b {
		matched = s.fallback[matched-1]
	}
	if s.text[matched] == b {
		matched++
	}
	return matched
}

func (all secrets) hide(text string) string {
	var out strings.Builder
	m := all.mask(&out)
	m.write([]byte(text))
	m.flush()
	return out.String()
}

// mask hides secrets in one stream, however it is cut into writes and however they overlap.
// The writer behind it must not fail.
type mask struct {
	secrets secrets
	out     io.Writer

	mu      sync.Mutex
	matched []int
	// held is the output that may yet turn out to be secret, and hidden says which of its bytes already are.
	held   []byte
	hidden []bool
	hiding bool
}

func (all secrets) mask(out io.Writer) *mask {
	return &mask{secrets: all, out: out, matched: make([]int, len(all))}
}

func (m *mask) Write(p []byte) (int, error) {
	if len(m.secrets) == 0 {
		return m.out.Write(p)
	}
	m.write(p)
	return len(p), nil
}

func (m *mask) write(p []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	from, keep := len(m.held), 0
	m.held, m.hidden = append(m.held, p...), append(m.hidden, make([]bool, len(p))...)
	for i := range m.secrets {
		m.matched[i] = m.search(&m.secrets[i], m.matched[i], from)
		keep = max(keep, m.matched[i])
	}
	m.release(len(m.held) - keep)
}

// search marks where s occurs, going on from an earlier search, and returns how much of s ends the output.
func (m *mask) search(s *secret, matched, from int) int {
	marked := 0
	for i := from; i < len(m.held); i++ {
		if matched == 0 {
			skip := bytes.IndexByte(m.held[i:], s.text[0])
			if skip < 0 {
				break
			}
			i += skip
		}
		if matched = s.advance(matched, m.held[i]); matched == len(s.text) {
			for marked = max(marked, i+1-matched); marked <= i; marked++ {
				m.hidden[marked] = true
			}
			matched = s.fallback[matched-1]
		}
	}
	return matched
}

// release passes on the first n held bytes, with one mark for each run of hidden ones.
func (m *mask) release(n int) {
	out := make([]byte, 0, n)
	for i, b := range m.held[:n] {
		if !m.hidden[i] {
			out = append(out, b)
		} else if !m.hiding {
			out = append(out, masked...)
		}
		m.hiding = m.hidden[i]
	}
	m.held, m.hidden = m.held[n:], m.hidden[n:]
	_, _ = m.out.Write(out)
}

// flush ends the stream.
func (m *mask) flush() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.release(len(m.held))
}
