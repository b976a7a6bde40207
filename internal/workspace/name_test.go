package workspace

import (
	"errors"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"pgregory.net/rapid"
)

// awkward builds strings from the pieces that path handling gets wrong.
func awkward() *rapid.Generator[string] {
	piece := rapid.SampledFrom([]string{
		"/", `\`, ".", "..", "a", " ", "\x00", "\n", "\x7f", "\xc2", "\x85", "\xff", "é", "文", "😀", "\uFFFD", "\U0010FEC2", "\U0010FE85", "\xf4\x8f",
	})
	return rapid.Map(rapid.SliceOfN(piece, 0, 12), func(pieces []string) string { return strings.Join(pieces, "") })
}

func checkDisplay(t rapid.TB, raw string) {
	shown := Display(raw)
	if !utf8.ValidString(shown) || undisplay(shown) != raw || strings.Count(shown, "/") != strings.Count(raw, "/") {
		t.Fatalf("Display(%q) = %q, which reads back as %q", raw, shown, undisplay(shown))
	}
}

func checkClean(t rapid.TB, given string) {
	name, err := Clean(given)
	if err != nil {
		if !errors.Is(err, ErrBadPath) {
			t.Fatalf("Clean(%q): %v", given, err)
		}
		return
	}
	if again, err := Clean(Display(name)); !filepath.IsLocal(name) || strings.Contains("/"+given+"/", "/../") || again != name {
		t.Fatalf("Clean(%q) = %q, and then %q, %v", given, name, again, err)
	}
}

func checkUploadName(t rapid.TB, given string) {
	name, err := UploadName(given)
	if err != nil {
		return
	}
	raw, err := Clean(name)
	again, _ := UploadName(name)
	if err != nil || raw == "." || strings.ContainsAny(raw, `/\`) || strings.ContainsFunc(raw, unicode.IsControl) || again != name {
		t.Fatalf("UploadName(%q) = %q, which is %q on disk (%v)", given, name, raw, err)
	}
}

func checkIdentity(t rapid.TB, a, b string) {
	token, err := TokenIdentity(a)
	if want := regexp.MustCompile(`^[!-~]{1,256}$`).MatchString(a); (err == nil) != want {
		t.Fatalf("TokenIdentity(%q): %v", a, err)
	}
	valid := func(s string) bool {
		return regexp.MustCompile(`^[A-Za-z0-9._-]{1,128}$`).MatchString(s) && s != "." && s != ".."
	}
	scoped, err := ScopedIdentity(a, b)
	if (err == nil) != (valid(a) && valid(b)) {
		t.Fatalf("ScopedIdentity(%q, %q): %v", a, b, err)
	}
	if parsed, ok := parseKey(scoped.String()); err == nil && (scoped == token || !ok || parsed != scoped) {
		t.Fatalf("%q and %q give the key %s", a, b, scoped)
	}
}

func TestNameProperties(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		name := awkward().Draw(t, "name")
		checkDisplay(t, name)
		checkClean(t, name)
		checkUploadName(t, name)
		checkIdentity(t, name, awkward().Draw(t, "principal"))
	})
}

func FuzzNames(f *testing.F) {
	for _, seed := range []string{"", "a/b", "../a", "a/./b/", `C:\x\y.txt`, "\xc2\n\x85", ".\x01.", "caf\xe9", "\U0010FEFF", strings.Repeat("x", 256)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		checkDisplay(t, name)
		checkClean(t, name)
		checkUploadName(t, name)
	})
}

func FuzzIdentity(f *testing.F) {
	for _, seed := range [][2]string{{"a", "b"}, {"../x", ".."}, {"a b", "a"}, {"a\x00b", "é"}, {strings.Repeat("x", 128), strings.Repeat("x", 129)}, {strings.Repeat("x", 257), ""}} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, a, b string) { checkIdentity(t, a, b) })
}

func TestOrdinaryNamesAreUntouched(t *testing.T) {
	for given, want := range map[string]string{
		"a b.txt": "a b.txt", "报告😀.csv": "报告😀.csv", "50%25.txt": "50%25.txt", "\uFFFD": "\uFFFD", ".env": ".env",
		"../../etc/passwd": "passwd", `C:\Users\me\a.txt`: "a.txt", "a\r\n\tb\x7f": "ab",
	} {
		if got, err := UploadName(given); got != want {
			t.Errorf("UploadName(%q) = %q, %v; want %q", given, got, err, want)
		}
	}
}

// The expected keys come from `printf 'runbox.identity.v1\0token\0alice' | sha256sum`, and its like.
func TestKeysAreRunboxs(t *testing.T) {
	token, _ := TokenIdentity("alice")
	scoped, _ := ScopedIdentity("acme", "alice")
	if token.String() != "822f222de585a9b1abe48348a785be94b22c62e11bdc803b763b64973b6c9db6" {
		t.Errorf("token: %s", token)
	}
	if scoped.String() != "9db9f30180e8300c2764a99b9def125d9dd86908d3cf2e5e1d19f601d79a679d" {
		t.Errorf("scoped: %s", scoped)
	}
}
