package main

import (
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/config"
)

var allSettings = sync.OnceValue(config.Settings)

// settingFlag keeps a flag's values as typed. Package config checks them, as it does those of the other sources.
type settingFlag struct {
	cli.GenericFlag
	setting *config.Setting
	given   flagTexts
}

// String is the flag's line in the help.
func (f *settingFlag) String() string {
	s := f.setting
	name, help := "--"+s.Flag(), s.Help
	if !s.IsSwitch() {
		name += " " + s.Form()
	}
	if s.Default != "" {
		help += " (default: " + s.Default + ")"
	}
	return fmt.Sprintf("%s\t%s [$%s]", name, help, s.Variable)
}

type flagTexts struct {
	texts    []string
	isSwitch bool
}

func (t *flagTexts) Set(text string) error { t.texts = append(t.texts, text); return nil }
func (t *flagTexts) String() string        { return "" }
func (t *flagTexts) Get() any              { return t.texts }
func (t *flagTexts) IsBoolFlag() bool      { return t.isSwitch }

// settingFlags returns a flag for each setting in the groups.
func settingFlags(groups ...config.Group) []cli.Flag {
	var flags []cli.Flag
	settings := allSettings()
	for i := range settings {
		s := &settings[i]
		if !slices.Contains(groups, s.Group) {
			continue
		}
		f := &settingFlag{setting: s, given: flagTexts{isSwitch: s.IsSwitch()}}
		f.GenericFlag = cli.GenericFlag{Name: s.Flag(), Usage: s.Help, Value: &f.given}
		if s.Group != config.General {
			f.Category = string(s.Group)
		}
		flags = append(flags, f)
	}
	return flags
}

func configFlag() cli.Flag {
	return &cli.StringFlag{
		Name: "config", Usage: "read settings from this YAML `FILE`", TakesFile: true,
		Sources: cli.EnvVars(config.FileVariable),
	}
}

func loadConfig(cmd *cli.Command, foreignKeys bool) (c *config.Config, warnings []string, err error) {
	flags := map[string][]string{}
	for _, level := range cmd.Lineage() {
		for _, flag := range level.Flags {
			if f, ok := flag.(*settingFlag); ok && f.given.texts != nil {
				flags[f.Name] = f.given.texts
			}
		}
	}
	return config.Load(config.Sources{File: cmd.String("config"), Environ: os.Environ(), Flags: flags, ForeignKeys: foreignKeys})
}

// noArguments refuses what is often a switch's value, as in "--allow-anonymous false".
// It does not repeat the argument, which may be part of a secret that was not quoted.
func noArguments(cmd *cli.Command) error {
	if cmd.Args().Present() {
		return fmt.Errorf("`%s` takes no arguments (a switch is written --name or --name=false)", cmd.FullName())
	}
	return nil
}
