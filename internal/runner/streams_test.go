package runner

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"
)

func writeInPieces(t *rapid.T, w io.Writer, text string) {
	for text != "" {
		n := rapid.IntRange(1, len(text)).Draw(t, "piece")
		_, _ = io.WriteString(w, text[:n])
		text = text[n:]
	}
}

func TestCaptureKeepsBothEnds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text, limit := rapid.StringMatching(`[aé€😀]{0,80}`).Draw(t, "text"), rapid.IntRange(0, 60).Draw(t, "limit")
		var all strings.Builder
		c := capture{limit: limit, also: &all}
		writeInPieces(t, &c, text)
		got, cut := c.text()
		if all.String() != text || cut != (len(text) > limit) || !cut && got != text {
			t.Fatalf("kept %q, cut %v, and passed on %q", got, cut, all.String())
		}
		if !cut {
			return
		}
		parts := strings.Split(got, "\n")
		head, tail := parts[0], parts[2]
		kept := len(head) + len(tail)
		if !strings.HasPrefix(text, head) || !strings.HasSuffix(text, tail) || !utf8.ValidString(got) ||
			kept > limit || kept < limit-6 || parts[1] != fmt.Sprintf("…(%d bytes truncated)…", len(text)-kept) {
			t.Fatalf("kept %q", got)
		}
	})
}

func TestComparerAgreesWithTrimmingBothTexts(t *testing.T) {
	trimmed := func(text string) string {
		lines := strings.Split(text, "\n")
		for i, line := range lines {
			lines[i] = strings.TrimRight(line, " \t\r")
		}
		return strings.TrimRight(strings.Join(lines, "\n"), "\n")
	}
	space := rapid.StringMatching(`[ \t\r\n]{0,2}`)
	rapid.Check(t, func(t *rapid.T) {
		// The two share most of their parts, or they would hardly ever match.
		var expected, output string
		for _, part := range rapid.SliceOfN(rapid.StringMatching(`[ab \n]`), 0, 6).Draw(t, "parts") {
			expected, output = expected+part, output+part
			switch rapid.IntRange(0, 5).Draw(t, "change") {
			case 0:
				expected += space.Draw(t, "space")
			case 1:
				output += space.Draw(t, "space")
			case 2:
				output = output[:len(output)-1]
			}
		}
		for exact, want := range map[bool]bool{true: output == expected, false: trimmed(output) == trimmed(expected)} {
			c := newComparer(expected, exact)
			if writeInPieces(t, c, output); c.matched() != want {
				t.Fatalf("%q against %q, exact %v: matched is %v", output, expected, exact, !want)
			}
		}
	})
}
