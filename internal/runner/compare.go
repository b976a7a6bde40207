package runner

import "strings"

const blanks = " \t\r\v\f"

// comparer checks a stream against an expected text as it comes, in constant memory.
// Unless exact, white space at the end of each line and of the whole does not count.
type comparer struct {
	rest  string // what is still expected
	exact bool
	wrong bool

	// The white space since the last other character: its line breaks, and the blanks after the last of those.
	breaks, blanks int
	blanksDiffer   bool
}

func newComparer(expected string, exact bool) *comparer {
	if !exact {
		var trimmed strings.Builder
		for line := range strings.Lines(strings.TrimPrefix(expected, "\uFEFF")) {
			trimmed.WriteString(strings.TrimRight(line, blanks+"\n") + "\n")
		}
		expected = strings.TrimRight(trimmed.String(), "\n")
	}
	return &comparer{rest: expected, exact: exact}
}

func (c *comparer) Write(p []byte) (int, error) {
	for i := 0; i < len(p) && !c.wrong; i++ {
		at := c.breaks + c.blanks
		same := at < len(c.rest) && c.rest[at] == p[i]
		switch {
		case c.exact || p[i] > ' ' || !strings.ContainsRune(blanks+"\n", rune(p[i])):
			if c.wrong = !same || c.blanksDiffer || strings.Count(c.rest[:c.breaks], "\n") != c.breaks; !c.wrong {
				c.rest, c.breaks, c.blanks = c.rest[at+1:], 0, 0
			}
		case p[i] == '\n':
			c.breaks, c.blanks, c.blanksDiffer = c.breaks+1, 0, false
		default:
			c.blanks, c.blanksDiffer = c.blanks+1, c.blanksDiffer || !same
		}
	}
	return len(p), nil
}

func (c *comparer) matched() bool { return !c.wrong && c.rest == "" }
