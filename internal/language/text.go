package language

import (
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Clean undoes what editors add to text: a byte order mark, with the encoding that it names, and CRLF.
func Clean(text string) string {
	if decoded, _, err := transform.String(unicode.BOMOverride(transform.Nop), text); err == nil {
		text = decoded
	}
	return strings.ReplaceAll(text, "\r\n", "\n")
}

// cleanLines also takes a lone CR for a line break. In code it could be part of a string.
func cleanLines(text string) string { return strings.ReplaceAll(Clean(text), "\r", "\n") }
