// Package docs checks that the manual points at things that exist.
package docs

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// read returns the text of each file that matches a pattern, by its path.
func read(t *testing.T, patterns ...string) map[string]string {
	t.Helper()
	files := map[string]string{}
	for _, pattern := range patterns {
		paths, _ := filepath.Glob("../../" + pattern)
		if len(paths) == 0 {
			t.Fatalf("no file is %s", pattern)
		}
		for _, path := range paths {
			text, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			files[path] = string(text)
		}
	}
	return files
}

func manual(t *testing.T) map[string]string { return read(t, "*.md", "docs/*.md", "examples/*.md") }

func TestLinksLeadSomewhere(t *testing.T) {
	pages, plain := manual(t), strings.NewReplacer(" ", "-", "'", "", ",", "", "`", "")
	for page, text := range pages {
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(text, -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			_, err := os.Stat(target)
			if heading := "#-" + link[2] + "\n"; err != nil || link[2] != "" && !strings.Contains(plain.Replace(strings.ToLower(pages[target])), heading) {
				t.Errorf("%s has the dead link %s", page, link[0])
			}
		}
	}
}

func TestNamedTestsExist(t *testing.T) {
	var tests strings.Builder
	for _, text := range read(t, "test/*/*_test.go", "internal/*/*_test.go") {
		tests.WriteString(text)
	}
	for page, text := range manual(t) {
		for _, name := range regexp.MustCompile("`(Test\\w+)`").FindAllStringSubmatch(text, -1) {
			if !strings.Contains(tests.String(), "func "+name[1]+"(") {
				t.Errorf("%s names %s, which is no test", page, name[1])
			}
		}
	}
}
