package config

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "rewrite the tables in docs/settings.md")

const docsPage = "../../docs/settings.md"

func TestDocsListEverySetting(t *testing.T) {
	page, err := os.ReadFile(docsPage)
	if err != nil {
		t.Fatal(err)
	}
	const mark = "-update -->\n"
	prose, tables, _ := strings.Cut(string(page), mark)
	if *update {
		if err := os.WriteFile(docsPage, []byte(prose+mark+settingTables()), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	if diff := cmp.Diff(settingTables(), tables); diff != "" {
		t.Errorf("%s differs from the code; run this test with -update (-code +page):\n%s", docsPage, diff)
	}
}

func TestDocsExampleLoads(t *testing.T) {
	page, err := os.ReadFile(docsPage)
	if err != nil {
		t.Fatal(err)
	}
	_, rest, _ := strings.Cut(string(page), "```yaml\n")
	example, _, _ := strings.Cut(rest, "```")
	if got := mustLoad(t, Sources{File: save(t, example)}).Memory; got != 1<<30 {
		t.Errorf("memory = %d, want 1 GiB", got)
	}
}

func settingTables() string {
	var page strings.Builder
	var group Group
	for _, s := range Settings() {
		if s.Group != group {
			group = s.Group
			fmt.Fprintf(&page, "\n## %s\n\n| Key | Variable | Default | Meaning |\n|---|---|---|---|\n", group)
		}
		defaultText, help := "", s.Help
		if s.Default != "" {
			defaultText = "`" + s.Default + "`"
		}
		if !s.IsSwitch() && strings.Contains(s.Form(), "|") {
			help += ": `" + strings.ReplaceAll(s.Form(), "|", "`, `") + "`"
		}
		fmt.Fprintf(&page, "| `%s` | `%s` | %s | %s |\n", s.Key, s.Variable, defaultText, help)
	}
	return page.String()
}
