package workspace

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/sys/unix"
)

// Errors that a front door tells apart, beside fs.ErrNotExist. Each is wrapped in a text for the caller.
var (
	ErrBadPath     = errors.New("bad path")
	ErrBadIdentity = errors.New("bad identity")
	ErrQuota       = errors.New("quota exceeded")
)

// A byte that is not UTF-8 is shown as this private-use character plus its value.
const escapeBase = 0x10FE00

func isEscape(r rune) bool { return r >= escapeBase+utf8.RuneSelf && r <= escapeBase+0xFF }

// Display turns a path on disk into valid UTF-8, which every method of Dir takes back as that path.
func Display(path string) string {
	if utf8.ValidString(path) && !strings.ContainsFunc(path, isEscape) {
		return path
	}
	var shown strings.Builder
	for len(path) > 0 {
		r, size := utf8.DecodeRuneInString(path)
		if isEscape(r) || (r == utf8.RuneError && size == 1) {
			r, size = escapeBase+rune(path[0]), 1
		}
		shown.WriteRune(r)
		path = path[size:]
	}
	return shown.String()
}

// undisplay reverses Display, and keeps bytes that are not UTF-8 as they are.
func undisplay(shown string) string {
	if !strings.ContainsFunc(shown, isEscape) {
		return shown
	}
	var raw []byte
	for len(shown) > 0 {
		r, size := utf8.DecodeRuneInString(shown)
		if isEscape(r) {
			raw = append(raw, byte(r-escapeBase))
		} else {
			raw = append(raw, shown[:size]...)
		}
		shown = shown[size:]
	}
	return string(raw)
}

// Clean checks a caller's path and gives it as it is on disk: relative, with no empty, "." or ".." segment.
// The root is ".".
func Clean(unsafeName string) (string, error) {
	name := undisplay(unsafeName)
	switch {
	case len(name) >= unix.PathMax:
		return "", fmt.Errorf("%w: it is longer than %d bytes", ErrBadPath, unix.PathMax-1)
	case strings.HasPrefix(name, "/"):
		return "", badPath(name, "is absolute; give it relative to the workspace")
	case strings.ContainsRune(name, 0):
		return "", badPath(name, "holds a NUL byte")
	}
	for segment := range strings.SplitSeq(name, "/") {
		if segment == ".." {
			return "", badPath(name, `has a ".." segment`)
		}
		if len(segment) > unix.NAME_MAX {
			return "", badPath(name, fmt.Sprintf("has a segment longer than %d bytes", unix.NAME_MAX))
		}
	}
	return path.Clean(name), nil
}

// UploadName is the name that an uploaded file gets, in Display's form: the last segment, by either slash,
// less control characters.
func UploadName(unsafeName string) (string, error) {
	last := unsafeName[strings.LastIndexAny(unsafeName, `/\`)+1:]
	name := undisplay(last)
	// Dropping a character can join the stray bytes around it into another control character.
	for strings.ContainsFunc(name, unicode.IsControl) {
		name = strings.Join(strings.FieldsFunc(name, unicode.IsControl), "")
	}
	if slices.Contains([]string{"", ".", ".."}, name) {
		return "", badPath(unsafeName, "does not end in a file name")
	}
	if len(name) > unix.NAME_MAX {
		return "", fmt.Errorf("%w: the file name is longer than %d bytes", ErrBadPath, unix.NAME_MAX)
	}
	return Display(name), nil
}

func badPath(name, why string) error { return fmt.Errorf("%w: %.300q %s", ErrBadPath, name, why) }
