package language

import (
	"slices"
	"strings"
	"testing"
	"unicode"

	"pgregory.net/rapid"
)

func TestListsAsPeopleWriteThem(t *testing.T) {
	for list, want := range map[string]string{
		"b a,c\nd,  a":                                "a|b|c|d",
		"pydantic>=2,<3 uvicorn[a,b]":                 "pydantic>=2,<3|uvicorn[a,b]",
		"pydantic >= 2, < 3, uvicorn [a, b]":          "pydantic>=2,<3|uvicorn[a,b]",
		"\uFEFF# mine\r\na==1  # pinned\r\n\r\nb\r\n": "a==1|b",
		"\xff\xfea\x00\r\x00\n\x00b\x00":              "a|b",
		"a\u00a0b\tc":                                 "a|b|c",
		`"a>=1" 'b'`:                                  "a>=1|b",
		"a; python_version < '3.13'\nb":               "a; python_version < '3.13'|b",
		"a @ https://host/a.whl#sha256=0 b":           "a @ https://host/a.whl#sha256=0|b",
		"@types/node@22 zod@>=3 <4":                   "@types/node@22|zod@>=3 <4",
		"github.com/google/uuid@v1.6.0, rake:13.0":    "github.com/google/uuid@v1.6.0|rake:13.0",
		"# mine\ra\rb":                                "a|b",
		" ,\n":                                        "",
	} {
		if got, err := ParsePackages(list); err != nil || strings.Join(got, "|") != want {
			t.Errorf("%q gave %q, %v; want %q", list, got, err, want)
		}
	}
}

func TestBadListsNameTheCause(t *testing.T) {
	var many strings.Builder
	for i := range MaxPackages + 1 {
		many.WriteString(strings.Repeat("a", i/26+1) + string(rune('a'+i%26)) + " ")
	}
	for list, want := range map[string]string{
		"-r x":                                "option",
		"a --pre":                             "option",
		"./local":                             "name",
		"“a”":                                 "name",
		"a[b":                                 "bracket",
		"a\x00b":                              "printed",
		strings.Repeat("a", maxPackageSize+1): "2048 bytes",
		strings.Repeat("a ", MaxDepsBytes):    "list of dependencies is over",
		many.String():                         "500 allowed",
	} {
		if got, err := ParsePackages(list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q gave %.40q, %v; want an error with %q", list, got, err, want)
		}
	}
}

func TestAddedPackagesReplaceTheirOlderVersions(t *testing.T) {
	got := AddPackages([]string{"A==1", "b[x]", "@s/p@1", "@s/q", "ab", "g:1", "github:u/r"}, []string{"a>=2", "b", "@s/p@2", "g:2", "github:u/s"})
	if want := []string{"@s/q", "ab", "github:u/r", "a>=2", "b", "@s/p@2", "g:2", "github:u/s"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestSeparatorsAndOrderDoNotMatter(t *testing.T) {
	pkg := rapid.StringMatching(`[a-z][a-z0-9_.-]{0,5}(\[a(,b)?\])?((==|>=|~=)[0-9]\.[0-9](,<[0-9])?)?`)
	rapid.Check(t, func(t *rapid.T) {
		want := rapid.SliceOfDistinct(pkg, rapid.ID).Draw(t, "packages")
		var list strings.Builder
		for _, p := range want {
			list.WriteString(p + rapid.SampledFrom([]string{" ", ",", ", ", "\n", "\r\n", "\t", " # note\n"}).Draw(t, "separator"))
		}
		slices.Sort(want)
		if got, err := ParsePackages(list.String()); err != nil || !slices.Equal(got, want) {
			t.Fatalf("%q gave %q, %v", list.String(), got, err)
		}
	})
}

func FuzzParsePackages(f *testing.F) {
	for _, seed := range []string{"a>=2,<3 b[c, d]", "a @ b #c", "; -x", "a;#", "'-r'", "\xff\xfe-\x00", "a[ -b", "a\r-b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, list string) {
		packages, _ := ParsePackages(list)
		for _, p := range packages {
			if p == "" || p[0] == '-' || len(p) > maxPackageSize || strings.ContainsFunc(p, unicode.IsControl) {
				t.Fatalf("%q gave the package %q", list, p)
			}
		}
		// A REPL's set is read again at each call.
		if again, err := ParsePackages(packages...); err != nil || !slices.Equal(again, packages) {
			t.Fatalf("%q gave %q, and that gave %q, %v", list, packages, again, err)
		}
	})
}
